package keeper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// reachTimeout bounds the attempts to reach a keeper. It allows for one that is stopping.
const reachTimeout = StopTimeout + 5*time.Second

func (c *Client) call(ctx context.Context, req Request) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if _, err := c.request(ctx, req); err != nil {
		return fmt.Errorf("%s task %s: %w", req.Op, req.ID, err)
	}
	return nil
}

// replyTimeout is how long a keeper that is not hung may take to answer.
func (c *Client) replyTimeout(op Operation) time.Duration {
	switch op {
	case OpSubscribe:
		return 2 * reachTimeout
	case OpStart, OpStartContainer:
		// A container's start is two calls of the runtime, and the keeper's own timeout has the better message.
		return 2 * (c.runtimeTimeout + reachTimeout)
	default:
		return RuntimeTimeout
	}
}

// request sends req and returns once the keeper has accepted it, unless that takes too long or the
// keeper is found hung. The connection stays open until ctx ends, so the caller must cancel ctx.
func (c *Client) request(ctx context.Context, req Request) (*Conn, error) {
	answering := c.health.current()
	if err := context.Cause(answering); err != nil {
		return nil, err
	}
	ctx, abort := context.WithCancelCause(ctx)
	defer context.AfterFunc(answering, func() { abort(context.Cause(answering)) })()
	timeout := c.replyTimeout(req.Op)
	defer time.AfterFunc(timeout, func() { abort(fmt.Errorf("the keeper gave no answer in %s", timeout)) }).Stop()
	conn, err := c.deliver(ctx, req)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return conn, nil
}

// deliver sends req, and turns to the next keeper if one dies before it answers.
func (c *Client) deliver(ctx context.Context, req Request) (conn *Conn, err error) {
	var answer Reply
	deadline := time.Now().Add(reachTimeout)
	procio.Poll(ctx, 500*time.Millisecond, func() bool {
		var socket net.Conn
		if socket, err = c.dial(ctx); err == nil {
			conn = NewConn(socket)
			_, answer, err = exchange(ctx, conn, req)
		}
		if err == nil || errors.Is(err, errSpawn) || errors.Is(err, errProtocol) {
			return true
		}
		err = fmt.Errorf("cannot reach the keeper (see %s): %w", c.store.Path(LogFile), err)
		return time.Now().After(deadline)
	})
	if err != nil {
		return nil, err
	}
	return conn, answer.err()
}

// exchange reads the keeper's hello, sends req and reads the reply. The connection is closed if
// that fails, and otherwise when ctx ends.
func exchange(ctx context.Context, conn *Conn, req Request) (greeting Hello, answer Reply, err error) {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer func() {
		if err != nil && stop() {
			_ = conn.Close()
		}
	}()
	if err := conn.Decode(&greeting); err != nil {
		return greeting, answer, err
	}
	if greeting.Version != ProtocolVersion {
		return greeting, answer, ProtocolMismatch(greeting.Version, ProtocolVersion)
	}
	req.Version = ProtocolVersion
	if err := conn.Encode(req); err != nil {
		return greeting, answer, err
	}
	err = conn.Decode(&answer)
	return greeting, answer, err
}

// dial connects to the keeper, and starts one if none listens.
func (c *Client) dial(ctx context.Context) (net.Conn, error) {
	if conn, err := c.store.connect(ctx); err == nil {
		return conn, nil
	} else if c.external {
		return nil, fmt.Errorf("it is not running; start it with `systemctl start vkubelet-keeper`: %w", err)
	}
	select {
	case c.spawning <- struct{}{}:
		defer func() { <-c.spawning }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if conn, err := c.store.connect(ctx); !errors.Is(err, syscall.ENOENT) && !errors.Is(err, syscall.ECONNREFUSED) {
		return conn, err
	}
	if err := c.spawn(ctx); err != nil {
		return nil, fmt.Errorf("%w: %w", errSpawn, err)
	}
	return c.store.connect(ctx)
}

// errSpawn is a keeper's failure to start, which is not worth an immediate retry.
var errSpawn = errors.New("start the keeper")

// spawn starts a keeper, and waits until it serves or has found that another does.
// It waits even if ctx ends, so that no keeper is still making files when its caller has returned.
func (c *Client) spawn(ctx context.Context) error {
	self, err := proc.Executable()
	if err != nil {
		return err
	}
	ready, readyOut, err := os.Pipe()
	if err != nil {
		return err
	}
	defer procio.Close(ready)
	keeper := &exec.Cmd{
		Path: self, Args: []string{os.Args[0], CommandName, OnDemandMode, c.stateDir},
		Env: []string{}, Dir: "/", ExtraFiles: []*os.File{readyOut},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	err = keeper.Start()
	procio.Close(readyOut)
	if err != nil {
		return err
	}
	go func() { _ = keeper.Wait() }()
	c.log.Debug("started a keeper", "pid", keeper.Process.Pid)

	_ = ready.SetReadDeadline(time.Now().Add(reachTimeout))
	if reason, err := io.ReadAll(ready); err != nil {
		_ = keeper.Process.Kill()
		return fmt.Errorf("it was not ready in %s (see %s)", reachTimeout, c.store.Path(LogFile))
	} else if len(reason) > 0 {
		return errors.New(string(reason))
	}
	return ctx.Err()
}
