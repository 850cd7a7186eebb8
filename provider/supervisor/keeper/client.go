package keeper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"sync"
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
	Log      *slog.Logger
	// Changed is called when State(id) may have changed; an empty id means any task's. Run calls it,
	// with no lock held.
	Changed func(id string)
	// External says that a service manager starts the keeper, so the Client must not.
	External bool
}

// Client is the agent's handle on the keeper, which it starts when none runs.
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

	health                 *health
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
	if config.Changed == nil {
		config.Changed = func(string) {}
	}
	return &Client{
		stateDir: config.StateDir, store: store, log: config.Log,
		changed: config.Changed, spawning: make(chan struct{}, 1), runtimeTimeout: RuntimeTimeout, external: config.External,
		health: newHealth(), checkPeriod: checkPeriod, checkTick: checkTick,
	}, nil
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
		return State{}, c.health.err()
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
		// An older keeper may hold a process that the records no longer name.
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
	input := &inputWriter{conn: conn}
	if streams.Stdin != nil {
		go func() {
			_, _ = io.Copy(input, streams.Stdin)
			_ = input.send(InputFrame{EOF: true})
		}()
	}
	go procio.FollowResizes(ctx, streams.Resize, func(size provider.TerminalSize) {
		_ = input.send(InputFrame{Width: size.Width, Height: size.Height})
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

// inputWriter sends an attached client's frames.
type inputWriter struct {
	mu   sync.Mutex
	conn *Conn
}

func (w *inputWriter) send(frame InputFrame) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.conn.Encode(frame)
}

func (w *inputWriter) Write(data []byte) (int, error) {
	if err := w.send(InputFrame{Data: data}); err != nil {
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
