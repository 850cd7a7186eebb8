package keeper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// Config sets up a Client.
type Config struct {
	// StateDir is absolute. The keeper owns the directory "keeper" in it.
	StateDir string
	// Log may be nil.
	Log *slog.Logger
	// Changed is called when State(id) may have changed; an empty id means any task's. Run calls it,
	// with no lock held.
	Changed func(id string)
	// External says that a service manager starts the keeper, so the Client must not.
	External bool
}

// Client sends requests to the keeper, and starts one if none runs.
// It is safe for concurrent use.
type Client struct {
	stateDir string
	store    TaskStore
	log      *slog.Logger
	changed  func(id string)
	// spawning is held while a keeper starts.
	spawning       chan struct{}
	runtimeTimeout time.Duration
	external       bool
	unreachable    atomic.Pointer[error]

	health                 atomic.Pointer[health]
	checkPeriod, checkTick time.Duration
}

// Open prepares the keeper's directory. It does not start a keeper.
func Open(config Config) (*Client, error) {
	store, err := OpenTaskStore(config.StateDir)
	if err == nil {
		err = errors.Join(store.Create(), procio.CloseOnExecAll())
	}
	if err != nil {
		return nil, fmt.Errorf("keeper: %w", err)
	}
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	if config.Changed == nil {
		config.Changed = func(string) {}
	}
	c := &Client{
		stateDir: config.StateDir, store: store, log: config.Log, changed: config.Changed, external: config.External,
		spawning: make(chan struct{}, 1), runtimeTimeout: RuntimeTimeout, checkPeriod: checkPeriod, checkTick: checkTick,
	}
	c.resetHealth()
	return c, nil
}

// Start runs the task unless it has run before, and returns once its State is
// Running or Exited. A command that cannot be executed is no error: the task is
// then Exited, with StartError set.
func (c *Client) Start(ctx context.Context, spec Spec) error {
	if err := spec.validate(); err != nil {
		return err
	}
	req := Request{Op: OpStart, ID: spec.ID, Task: spec.taskRequest()}
	req.Task.RuntimeTimeout = c.runtimeTimeout
	if spec.Bundle != "" {
		req.Op = OpStartContainer
	}
	if spec.Confidential {
		if err := c.store.Task(spec.ID).markConfidential(); err != nil {
			return fmt.Errorf("start task %s: %w", spec.ID, err)
		}
	}
	return c.call(ctx, req)
}

// Settle is State, but first waits for a start that an earlier agent or keeper left in flight. It
// is safe to delete a container or its bundle only after Settle has returned Absent.
func (c *Client) Settle(ctx context.Context, id string) (State, error) {
	if state, err := c.State(id); err != nil || state.Phase != Absent {
		return state, err
	}
	if _, err := os.Stat(string(c.store.Task(id))); errors.Is(err, fs.ErrNotExist) {
		// A hung keeper may have a start that it has yet to read.
		return State{}, c.hung()
	}
	if err := c.Signal(ctx, id, 0); err != nil && !errors.Is(err, provider.ErrNotFound) {
		return State{}, err
	}
	return c.State(id)
}

// State reads the task's records. It needs no keeper.
func (c *Client) State(id string) (State, error) {
	if err := ValidateID(id); err != nil {
		return State{}, err
	}
	return c.store.State(id)
}

// List returns the IDs of the tasks that have files, in any phase. It needs no keeper.
func (c *Client) List() ([]string, error) { return c.store.List() }

// Signal signals the task's main process; SIGKILL ends a host process's whole tree.
// It does nothing to an Exited task, and returns provider.ErrNotFound for an Absent one.
func (c *Client) Signal(ctx context.Context, id string, sig syscall.Signal) error {
	if state, err := c.State(id); err != nil || state.Phase == Exited {
		return err
	}
	return c.call(ctx, Request{Op: OpSignal, ID: id, Signal: int(sig)})
}

// Kill sends SIGKILL, and returns once the task's end is on record.
func (c *Client) Kill(ctx context.Context, id string) error {
	if err := c.Signal(ctx, id, syscall.SIGKILL); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, c.runtimeTimeout,
		fmt.Errorf("task %s has not ended %s after SIGKILL; a process may be frozen, or wait on a dead mount", id, c.runtimeTimeout))
	defer cancel()
	var state State
	var err error
	if !procio.Poll(ctx, time.Second, func() bool {
		state, err = c.State(id)
		return err != nil || state.Phase != Running
	}) {
		return context.Cause(ctx)
	}
	return err
}

// Remove forgets a task that does not run, after which its ID is new again. The
// log is the caller's to delete.
func (c *Client) Remove(ctx context.Context, id string) error {
	if err := ValidateID(id); err != nil {
		return err
	}
	if _, err := os.Stat(string(c.store.Task(id))); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if state, _ := c.State(id); state.Lost && state.Damage != "" {
		// The records no longer name the process, but an older keeper may still be running it.
		_ = c.call(ctx, Request{Op: OpSignal, ID: id, Signal: int(syscall.SIGKILL)})
	}
	return c.call(ctx, Request{Op: OpRemove, ID: id})
}

// Attach joins streams to a task until that ends, ctx ends or a write fails. It
// returns provider.ErrNotRunning unless the task runs. A client that falls some
// megabytes behind is cut off with an error, because the task never waits for it.
func (c *Client) Attach(ctx context.Context, id string, streams provider.Streams) error {
	if err := ValidateID(id); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	conn, err := c.request(ctx, Request{Op: OpAttach, ID: id, Stdin: streams.Stdin != nil})
	if err != nil {
		return fmt.Errorf("attach to task %s: %w", id, err)
	}
	if streams.Stdin != nil {
		go func() {
			_, _ = io.Copy(inputWriter{conn}, streams.Stdin)
			_ = conn.Encode(InputFrame{EOF: true})
		}()
	}
	go procio.FollowResizes(ctx, streams.Resize, func(size provider.TerminalSize) {
		_ = conn.Encode(InputFrame{Width: size.Width, Height: size.Height})
	})
	outputs := map[provider.LogStream]io.Writer{provider.Stdout: streams.Stdout, provider.Stderr: streams.Stderr}
	for {
		var frame OutputFrame
		if err := conn.Decode(&frame); err != nil {
			return cmp.Or(ctx.Err(), fmt.Errorf("lost the keeper while attached to task %s: %w", id, err))
		}
		if frame.End != nil {
			return frame.End.err()
		}
		if out := outputs[frame.Stream]; out != nil {
			if _, err := out.Write(frame.Data); err != nil {
				return err
			}
		}
	}
}

// inputWriter sends an attached client's input as frames.
type inputWriter struct{ conn *Conn }

func (w inputWriter) Write(data []byte) (int, error) {
	if err := w.conn.Encode(InputFrame{Data: data}); err != nil {
		return 0, err
	}
	return len(data), nil
}

// Shutdown ends the keeper, if one runs, and waits until it is gone. A keeper
// with a running task refuses. Stop Run first, or it starts the next keeper.
func (c *Client) Shutdown(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, reachTimeout, c.hungError())
	defer cancel()
	var process proc.Identity
	if !procio.Poll(ctx, 100*time.Millisecond, func() bool {
		// A keeper that holds the lock and does not answer is starting or stopping.
		if conn, dialErr := c.store.connect(ctx); dialErr == nil {
			greeting, answer, exchangeErr := exchange(ctx, NewConn(conn), Request{Op: OpShutdown})
			if err = answer.err(); errors.Is(exchangeErr, errProtocol) {
				err = exchangeErr
			}
			if info, err := proc.Lookup(greeting.PID); err == nil {
				process = info.Identity
			}
		}
		var locked bool
		if err == nil {
			locked, err = procio.IsLocked(c.store.Path(LockFile))
		}
		return err != nil || !locked && (process == proc.Identity{} || !process.Running())
	}) {
		err = context.Cause(ctx)
	}
	if err != nil {
		return fmt.Errorf("shut down the keeper: %w", err)
	}
	return nil
}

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
	answering := c.health.Load().answering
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

// deliver sends req, and sends it again to the next keeper if one dies before it answers.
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
	conn, err := c.store.connect(ctx)
	if errors.Is(err, syscall.ENOENT) {
		err = fmt.Errorf("%w; a program of your own must list daemon.Command() in its Kind's Commands, and its tests must call providertest.Main", err)
	}
	return conn, err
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
