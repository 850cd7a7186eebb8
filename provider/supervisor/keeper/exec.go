package keeper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// ExecPIDFile is the name of the PID file of an OCI runtime's exec.
const ExecPIDFile = "pid"

const (
	// beginTimeout bounds the wait for a command to begin. A hook has no deadline of its own.
	beginTimeout = 2 * time.Minute
	// abortTimeout bounds each wait of an Exec whose context has ended.
	abortTimeout = time.Second
)

// Executor runs commands beside tasks. Its zero value is ready.
type Executor struct {
	// patience replaces beginTimeout, unless it is zero.
	patience time.Duration
	// hung maps a program whose start was given up to a channel that is closed when that returns.
	hung sync.Map
}

// program is what a start may hang on.
type program struct{ dir, name string }

// Exec runs a command as a child of the calling process, in a session of its own.
// Of spec it uses Args, Env, Dir, User, NoNewPrivileges and the fields that say so.
// Without a terminal it lasts, as under containerd, until the command's children
// too have closed their output. Stdout and Stderr may be one writer.
//
// Only the command's own non-zero exit is a *provider.ExitError. When ctx ends or a
// write to the streams fails, the session is killed and the cause returned, with
// provider.ErrExecNotBegun if that applies. If the command has exited by then, a
// deadline kills its children and gives its exit status, and a cancellation spares them.
//
// Set Bundle if Args is an OCI runtime's exec, which must write ExecPIDFile in Dir.
// Its terminal then passes keys on untouched, even those typed before the runtime is up.
func (e *Executor) Exec(ctx context.Context, spec Spec, streams provider.Streams) error {
	if ctx.Err() != nil {
		return notBegun(ctx)
	}
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)

	wiring := &execWiring{abort: abort, tty: streams.TTY}
	if err := wiring.open(&spec, streams); err != nil {
		wiring.close()
		return err
	}
	var started atomic.Pointer[execProcess]
	patience := cmp.Or(e.patience, beginTimeout)
	defer time.AfterFunc(patience, func() {
		if process := started.Load(); process == nil || process.commandPID() == 0 {
			abort(fmt.Errorf("gave up after %s", patience))
		}
	}).Stop()
	process, err := e.start(ctx, &spec, wiring)
	if err != nil {
		return err
	}
	started.Store(process)
	defer wiring.close()
	if wiring.socket != nil {
		if err := wiring.receiveTerminal(ctx, process.exited, streams); err != nil {
			if isClosed(process.exited) && process.status != nil {
				return process.status
			}
			abort(fmt.Errorf("receive the command's terminal: %w", err))
			return process.interrupt(ctx)
		}
	}
	wiring.feed(ctx, streams)

	drained := make(chan struct{})
	go func() {
		defer close(drained)
		<-process.exited
		if process.runtimeFailed() && ctx.Err() == nil {
			process.kill()
			wiring.stopAt(time.Now())
		}
		wiring.drain()
	}()
	select {
	case <-drained:
		if ctx.Err() == nil {
			return process.status
		}
	case <-ctx.Done():
	}
	err = process.interrupt(ctx)
	wiring.stopAt(time.Now())
	closesInTime(drained)
	return err
}

// start does not wait for a start that hangs, as on a dead file server. If it
// fails, it sees to it that wiring is closed.
func (e *Executor) start(ctx context.Context, spec *Spec, wiring *execWiring) (*execProcess, error) {
	key := program{dir: spec.Dir}
	if len(spec.Args) > 0 {
		key.name = spec.Args[0]
	}
	// A start that hangs holds a thread, and a probe would add one in each period.
	if earlier, ok := e.hung.Load(key); ok {
		select {
		case <-earlier.(chan struct{}):
		case <-ctx.Done():
			wiring.close()
			return nil, notBegun(ctx)
		}
	}
	var process *execProcess
	var err error
	started, cleaned := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(started)
		process, err = startExecProcess(spec, wiring.stdio, wiring.tty && wiring.socket == nil)
	}()
	select {
	case <-started:
		if err != nil {
			wiring.close()
		}
		return process, err
	case <-ctx.Done():
	}
	e.hung.Store(key, started)
	go func() {
		defer close(cleaned)
		defer e.hung.CompareAndDelete(key, started)
		// The fork may still need the descriptors.
		<-started
		if err == nil {
			process.kill()
		}
		wiring.close()
	}()
	closesInTime(cleaned)
	return nil, notBegun(ctx)
}

// interrupt ends an exec whose context has ended, and returns the result of Exec.
func (p *execProcess) interrupt(ctx context.Context) error {
	phase := p.phase()
	switch {
	case phase == Absent:
		p.kill()
		return notBegun(ctx)
	case phase == Exited && !errors.Is(ctx.Err(), context.DeadlineExceeded):
		p.killLeader()
		return context.Cause(ctx)
	}
	// A runtime is left to reap the command. It tells the exit code only once the children are gone.
	p.killCommand()
	if !closesInTime(p.exited) {
		p.kill()
	} else if phase == Exited {
		return p.status
	}
	return context.Cause(ctx)
}

func notBegun(ctx context.Context) error {
	return fmt.Errorf("%w: %w", provider.ErrExecNotBegun, context.Cause(ctx))
}

func closesInTime(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-time.After(abortTimeout):
		return false
	}
}
