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
)

// reachTimeout bounds the attempts to reach a keeper. It allows for one that is stopping.
const reachTimeout = stopTimeout + 5*time.Second

func (c *Client) call(ctx context.Context, req request) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if _, err := c.request(ctx, req); err != nil {
		return fmt.Errorf("%s task %s: %w", req.Op, req.ID, err)
	}
	return nil
}

// patienceFor is how long a keeper that is not hung may take to answer.
func (c *Client) patienceFor(op operation) time.Duration {
	switch op {
	case opSubscribe:
		return 2 * reachTimeout
	case opStart, opStartContainer:
		// The keeper's own reason is better, and a container's start is two calls.
		return 2 * (c.runtimeTimeout + reachTimeout)
	default:
		return runtimeTimeout
	}
}

// request gets req accepted, unless that takes too long or the keeper is found
// hung. The link stays open until ctx ends, which the caller must see to.
func (c *Client) request(ctx context.Context, req request) (*link, error) {
	answering := c.health.current()
	if err := context.Cause(answering); err != nil {
		return nil, err
	}
	ctx, abort := context.WithCancelCause(ctx)
	defer context.AfterFunc(answering, func() { abort(context.Cause(answering)) })()
	patience := c.patienceFor(req.Op)
	defer time.AfterFunc(patience, func() { abort(fmt.Errorf("the keeper gave no answer in %s", patience)) }).Stop()
	keeper, err := c.deliver(ctx, req)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return keeper, nil
}

// deliver turns to the next keeper if one dies before it answers.
func (c *Client) deliver(ctx context.Context, req request) (*link, error) {
	req.Version = protocolVersion
	deadline := time.Now().Add(reachTimeout)
	for pause := time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		conn, err := c.dial(ctx)
		if err == nil {
			keeper := newLink(conn)
			stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
			var answer reply
			if _, answer, err = exchange(keeper, req); err == nil {
				return keeper, answer.err()
			}
			stop()
			_ = conn.Close()
		}
		if _, final := errors.AsType[spawnError](err); final || errors.Is(err, errProtocol) {
			return nil, err
		}
		if ctx.Err() == nil && time.Now().After(deadline) {
			return nil, fmt.Errorf("cannot reach the keeper (see %s): %w", c.store.path(logFile), err)
		}
		if !sleep(ctx, pause) {
			return nil, ctx.Err()
		}
	}
}

func exchange(keeper *link, req request) (greeting hello, answer reply, err error) {
	if err := keeper.Decode(&greeting); err != nil {
		return greeting, answer, err
	}
	if greeting.Version != protocolVersion {
		return greeting, answer, protocolMismatch(greeting.Version, protocolVersion)
	}
	if err := keeper.Encode(req); err != nil {
		return greeting, answer, err
	}
	err = keeper.Decode(&answer)
	return greeting, answer, err
}

// sleep reports whether ctx outlasted the pause.
func sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-time.After(pause):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

func (c *Client) connect(ctx context.Context) (net.Conn, error) {
	return withSocketPath(c.store.dir, socketFile, func(path string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	})
}

// dial connects to the keeper, and starts one if none listens.
func (c *Client) dial(ctx context.Context) (net.Conn, error) {
	if conn, err := c.connect(ctx); err == nil {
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
	if conn, err := c.connect(ctx); !errors.Is(err, syscall.ENOENT) && !errors.Is(err, syscall.ECONNREFUSED) {
		return conn, err
	}
	if err := c.spawn(ctx); err != nil {
		return nil, spawnError{err}
	}
	return c.connect(ctx)
}

// spawnError is a keeper's failure to start, which trying again at once will not mend.
type spawnError struct {
	cause error
}

func (e spawnError) Error() string { return "start the keeper: " + e.cause.Error() }
func (e spawnError) Unwrap() error { return e.cause }

// spawn starts a keeper, and waits until it serves or has found that another does.
// It waits even if ctx ends, so that no keeper is still making files when its caller has returned.
func (c *Client) spawn(ctx context.Context) error {
	self, err := executable()
	if err != nil {
		return err
	}
	ready, readyOut, err := os.Pipe()
	if err != nil {
		return err
	}
	defer closeFiles(ready)
	keeper := &exec.Cmd{
		Path: self, Args: []string{os.Args[0], commandName, onDemandMode, c.stateDir},
		Env: []string{}, Dir: "/", ExtraFiles: []*os.File{readyOut},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	err = keeper.Start()
	closeFiles(readyOut)
	if err != nil {
		return err
	}
	go func() { _ = keeper.Wait() }()
	c.log.Debug("Started a keeper", "pid", keeper.Process.Pid)

	_ = ready.SetReadDeadline(time.Now().Add(reachTimeout))
	if reason, err := io.ReadAll(ready); err != nil {
		_ = keeper.Process.Kill()
		return fmt.Errorf("it was not ready in %s (see %s)", reachTimeout, c.store.path(logFile))
	} else if len(reason) > 0 {
		return errors.New(string(reason))
	}
	return ctx.Err()
}
