package keeper

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// maxReconnectPause spaces the starts of a keeper that keeps failing.
const maxReconnectPause = time.Second

// Run reports changes until ctx ends, and starts a new keeper as soon as one
// dies. It fails only if the running keeper speaks another protocol.
func (c *Client) Run(ctx context.Context) error {
	inputs := stdinWriters{store: c.store, files: map[string]*os.File{}}
	defer inputs.close()
	var checks sync.WaitGroup
	defer checks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	checks.Go(func() { c.checkHealth(ctx) })
	for ctx.Err() == nil {
		var err error
		// The back-off starts afresh after a subscription that lasted.
		procio.Poll(ctx, maxReconnectPause, func() bool {
			began := time.Now()
			if err = c.subscribe(ctx, inputs); errors.Is(err, errProtocol) {
				return true
			}
			if ctx.Err() == nil && c.health.err() == nil {
				c.log.Warn("lost the keeper; connecting again", "error", err)
			}
			return time.Since(began) > maxReconnectPause
		})
		if errors.Is(err, errProtocol) {
			return err
		}
	}
	return nil
}

// Unreachable returns an error while Run finds the keeper hung or cannot reach one. Changed is
// called with an empty ID when that begins and ends.
func (c *Client) Unreachable() error {
	if err := c.health.err(); err != nil {
		return err
	}
	if err := c.unreachable.Load(); err != nil {
		return *err
	}
	return nil
}

// subscribe lasts as long as one subscription.
func (c *Client) subscribe(ctx context.Context, inputs stdinWriters) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	conn, err := c.request(ctx, Request{Op: OpSubscribe})
	if err != nil {
		if ctx.Err() == nil && c.unreachable.Swap(&err) == nil {
			c.changed("")
		}
		return err
	}
	c.unreachable.Store(nil)
	inputs.updateAll()
	c.changed("")
	for {
		var change ChangeFrame
		if err := conn.Decode(&change); err != nil {
			return err
		}
		inputs.update(change.ID)
		c.changed(change.ID)
	}
}

// stdinWriters keeps a second writer on each open stdin, so that a task reads no
// EOF when either the keeper or the agent dies.
type stdinWriters struct {
	store TaskStore
	files map[string]*os.File
}

func (w stdinWriters) update(id string) {
	file, err := procio.OpenFIFO(w.store.Task(id).Path(StdinFile), unix.O_WRONLY, false)
	procio.Close(w.files[id])
	delete(w.files, id)
	if err == nil {
		w.files[id] = file
	}
}

func (w stdinWriters) updateAll() {
	ids, _ := w.store.List()
	for id := range w.files {
		ids = append(ids, id)
	}
	for _, id := range ids {
		w.update(id)
	}
}

func (w stdinWriters) close() {
	for _, file := range w.files {
		procio.Close(file)
	}
}

const (
	// checkPeriod is the time between two checks that the keeper answers.
	checkPeriod = 8 * time.Second
	// A keeper is hung after hungTicks of silence. They are counted one by one, so
	// that a pause of the agent or the whole host counts as one.
	checkTick = time.Second
	hungTicks = 10
)

// health says whether the keeper is known to be hung.
type health struct {
	mu sync.Mutex
	// answering ends, with the reason, when the keeper is found hung.
	answering context.Context
	markHung  context.CancelCauseFunc
}

func newHealth() *health {
	h := &health{}
	h.answering, h.markHung = context.WithCancelCause(context.Background())
	return h
}

func (h *health) current() context.Context {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.answering
}

func (h *health) err() error { return context.Cause(h.current()) }

// set records that the keeper is hung or, given nil, that it is not. It reports whether that is a change.
func (h *health) set(hung error) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if (hung != nil) == (h.answering.Err() != nil) {
		return false
	}
	if hung != nil {
		h.markHung(hung)
	} else {
		h.answering, h.markHung = context.WithCancelCause(context.Background())
	}
	return true
}

// checkHealth lasts until ctx ends.
func (c *Client) checkHealth(ctx context.Context) {
	_ = wait.PollUntilContextCancel(ctx, c.checkPeriod, false, func(ctx context.Context) (bool, error) {
		c.awaitHello(ctx)
		if c.health.set(nil) && ctx.Err() == nil {
			c.log.Info("the keeper is no longer hung")
			c.changed("")
		}
		return false, nil
	})
}

// awaitHello returns once the keeper sends its Hello on a new connection, as every version does, or
// is gone. The subscription reports a keeper that is gone.
func (c *Client) awaitHello(ctx context.Context) {
	ticks := 0
	silent := func() {
		if ticks++; ticks == hungTicks && c.health.set(c.hungError()) {
			c.log.Error("the keeper is hung", "error", c.health.err())
			c.changed("")
		}
	}
	var conn net.Conn
	var err error
	// EAGAIN says that the socket's backlog is full, which counts as silence.
	_ = wait.PollUntilContextCancel(ctx, c.checkTick, true, func(ctx context.Context) (bool, error) {
		if err != nil {
			silent()
		}
		conn, err = c.store.connect(ctx)
		return !errors.Is(err, syscall.EAGAIN), nil
	})
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	for staysSilent(conn, c.checkTick) {
		silent()
	}
}

func staysSilent(conn net.Conn, timeout time.Duration) bool {
	_ = conn.SetReadDeadline(time.Now().Add(timeout))
	_, err := conn.Read(make([]byte, 64))
	return errors.Is(err, os.ErrDeadlineExceeded)
}

func (c *Client) hungError() error {
	remedy := "kill the process whose PID is in " + c.store.Path(LockFile)
	if c.external {
		remedy = "restart it with `systemctl restart vkubelet-keeper`"
	}
	return fmt.Errorf("the keeper does not answer; %s, which leaves the pods running", remedy)
}
