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
)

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

// set takes nil for a keeper that is not hung, and reports whether that is news.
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
	for sleep(ctx, c.checkPeriod) {
		c.awaitHello(ctx)
		if c.health.set(nil) && ctx.Err() == nil {
			c.log.Info("The keeper is no longer hung")
			c.changed("")
		}
	}
}

// awaitHello returns once the keeper greets a new connection, as every version
// does, or is gone. That is for the subscription to report.
func (c *Client) awaitHello(ctx context.Context) {
	conn, err := c.connect(ctx)
	ticks := 0
	silent := func() {
		if ticks++; ticks == hungTicks && c.health.set(c.hungError()) {
			c.log.Error("The keeper is hung", "err", c.health.err())
			c.changed("")
		}
	}
	// The socket's backlog may be full.
	for ; errors.Is(err, syscall.EAGAIN) && sleep(ctx, c.checkTick); conn, err = c.connect(ctx) {
		silent()
	}
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	for staysSilent(conn, c.checkTick) {
		silent()
	}
}

func staysSilent(conn net.Conn, patience time.Duration) bool {
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	_, err := conn.Read(make([]byte, 64))
	return errors.Is(err, os.ErrDeadlineExceeded)
}

func (c *Client) hungError() error {
	remedy := "kill the process whose PID is in " + c.store.path(lockFile)
	if c.external {
		remedy = "restart it with `systemctl restart vkubelet-keeper`"
	}
	return fmt.Errorf("the keeper does not answer; %s, which leaves the pods running", remedy)
}
