package keeper

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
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
			if ctx.Err() == nil && c.hung() == nil {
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
	if err := c.hung(); err != nil {
		return err
	}
	if err := c.unreachable.Load(); err != nil {
		return *err
	}
	return nil
}

// subscribe reports changes until the connection or ctx ends.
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
	for _, id := range slices.AppendSeq(ids, maps.Keys(w.files)) {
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

// health lets requests fail at once while the keeper is hung. It is replaced when the keeper recovers.
type health struct {
	// answering ends, with the reason, when the keeper is found hung.
	answering context.Context
	markHung  context.CancelCauseFunc
}

func (c *Client) resetHealth() {
	answering, markHung := context.WithCancelCause(context.Background())
	c.health.Store(&health{answering: answering, markHung: markHung})
}

// hung returns an error while the keeper is known to be hung.
func (c *Client) hung() error { return context.Cause(c.health.Load().answering) }

// checkHealth probes the keeper periodically, until ctx ends.
func (c *Client) checkHealth(ctx context.Context) {
	_ = wait.PollUntilContextCancel(ctx, c.checkPeriod, false, func(ctx context.Context) (bool, error) {
		ticks := 0
		c.awaitHello(ctx, func() {
			if ticks++; ticks == hungTicks {
				c.health.Load().markHung(c.hungError())
				c.log.Error("the keeper is hung", "error", c.hung())
				c.changed("")
			}
		})
		if c.hung() == nil {
			return false, nil
		}
		c.resetHealth()
		if ctx.Err() == nil {
			c.log.Info("the keeper is no longer hung")
			c.changed("")
		}
		return false, nil
	})
}

// awaitHello returns once the keeper sends its Hello on a new connection, as every version does, or
// is gone, which the subscription reports. Until then it calls silent after each tick.
func (c *Client) awaitHello(ctx context.Context, silent func()) {
	conn, err := c.store.connect(ctx)
	// EAGAIN says that the socket's backlog is full, which counts as silence.
	if errors.Is(err, syscall.EAGAIN) {
		_ = wait.PollUntilContextCancel(ctx, c.checkTick, false, func(ctx context.Context) (bool, error) {
			silent()
			conn, err = c.store.connect(ctx)
			return !errors.Is(err, syscall.EAGAIN), nil
		})
	}
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	for {
		_ = conn.SetReadDeadline(time.Now().Add(c.checkTick))
		if _, err := conn.Read(make([]byte, 64)); !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
		silent()
	}
}

func (c *Client) hungError() error {
	remedy := "kill the process whose PID is in " + c.store.Path(LockFile)
	if c.external {
		remedy = "restart it with `systemctl restart vkubelet-keeper`"
	}
	return fmt.Errorf("the keeper does not answer; %s, which leaves the pods running", remedy)
}
