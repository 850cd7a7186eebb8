package keeper

import (
	"context"
	"errors"
	"fmt"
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
// Set Bundle if Args is an OCI runtime's exec in the foreground, which must write
// ExecPIDFile in Dir. Its terminal then passes keys on untouched, even those typed
// before the runtime is up.
func Exec(ctx context.Context, spec Spec, streams provider.Streams) error {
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
	defer time.AfterFunc(beginTimeout, func() {
		if process := started.Load(); process == nil || process.commandPID() == 0 {
			abort(fmt.Errorf("gave up after %s", beginTimeout))
		}
	}).Stop()
	process, err := startExec(ctx, &spec, wiring)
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

// startExec does not wait for a start that hangs, as on a dead file server. If it
// fails, it sees to it that wiring is closed.
func startExec(ctx context.Context, spec *Spec, wiring *execWiring) (*execProcess, error) {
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
	go func() {
		defer close(cleaned)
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
