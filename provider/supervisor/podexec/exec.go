// Package podexec runs a command beside a container, for `kubectl exec`, probes and lifecycle
// hooks. Such a command is a child of the agent, not of the keeper.
//
// It forks without os/exec, which searches the agent's PATH as the agent's user, and cannot give
// up on a fork that hangs.
package podexec

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// PIDFile is the name of the PID file of an OCI runtime's exec.
const PIDFile = "pid"

const (
	// beginTimeout bounds the wait for a command to begin. A hook has no deadline of its own.
	beginTimeout = 2 * time.Minute
	// abortTimeout bounds each wait of an Exec whose context has ended.
	abortTimeout = time.Second
)

// Spec describes one exec.
type Spec struct {
	Command proc.Command
	// Launcher, if set, starts the command.
	Launcher *Launcher
	// OOMScoreAdj is set on the child. Older versions of crun apply none to what they exec.
	OOMScoreAdj int
	// StdioOwner, if set, owns the pipes in place of the Command's user.
	StdioOwner *proc.User
	// RecordDir names a directory in which the exec is recorded while it runs, for KillRecorded.
	RecordDir string
	// OpenTerminal, if set, replaces procio.OpenTerminal.
	OpenTerminal func() (master, slave *os.File, err error)

	// OCIRuntime says that Command is an OCI runtime's exec, which must write PIDFile in its
	// working directory. Its terminal passes keys on untouched, even before the runtime is up.
	OCIRuntime bool
	// Detached says that the runtime's arguments include --detach.
	Detached bool
	// ConsoleSocket names a socket to create in the working directory, to which the runtime sends
	// the terminal. Without --console-socket, crun relays the terminal and may drop the last output.
	ConsoleSocket string
}

// Executor runs execs. Its zero value is ready to use.
type Executor struct {
	// beginTimeout replaces the constant of that name, unless it is zero.
	beginTimeout time.Duration
	// hung maps each program whose start timed out to a channel that is closed when that start returns.
	hung sync.Map
}

// program identifies the starts that would hang on the same file system.
type program struct{ dir, name string }

// Exec runs a command as a child of the calling process, in a session of its own. Without a
// terminal it lasts, as under containerd, until the command's children too have closed their
// output. Stdout and Stderr may be one writer.
//
// Only the command's own non-zero exit is a *provider.ExitError. When ctx ends or a write to the
// streams fails, the session is killed and the cause returned, with provider.ErrExecNotBegun if
// that applies. If the command has exited by then, a deadline kills its children and returns its
// exit status, and a cancellation leaves them running.
func (e *Executor) Exec(ctx context.Context, spec Spec, streams provider.Streams) error {
	if ctx.Err() != nil {
		return notBegun(ctx)
	}
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)

	stdio := &execStreams{abort: abort, tty: streams.TTY}
	if err := stdio.open(&spec, streams); err != nil {
		stdio.close()
		return err
	}
	var started atomic.Pointer[execProcess]
	timeout := cmp.Or(e.beginTimeout, beginTimeout)
	defer time.AfterFunc(timeout, func() {
		if process := started.Load(); process == nil || process.commandPID() == 0 {
			abort(fmt.Errorf("gave up after %s", timeout))
		}
	}).Stop()
	process, err := e.start(ctx, &spec, stdio)
	if err != nil {
		return err
	}
	started.Store(process)
	defer stdio.close()
	if stdio.socket != nil {
		if err := stdio.receiveTerminal(ctx, process.running, streams); err != nil {
			if process.hasExited() && process.status != nil {
				return process.status
			}
			abort(fmt.Errorf("receive the command's terminal: %w", err))
			return process.interrupt(ctx)
		}
	}
	stdio.copyInput(ctx, streams)

	drained := make(chan struct{})
	go func() {
		defer close(drained)
		<-process.running.Done()
		if process.runtimeFailed() && ctx.Err() == nil {
			process.kill()
			stdio.stopAt(time.Now())
		}
		stdio.drain()
	}()
	select {
	case <-drained:
		if ctx.Err() == nil {
			return process.status
		}
	case <-ctx.Done():
	}
	err = process.interrupt(ctx)
	stdio.stopAt(time.Now())
	awaitBriefly(drained)
	return err
}

// start returns when ctx ends even if the fork hangs, as on a dead file server. After an error, it
// closes stdio itself.
func (e *Executor) start(ctx context.Context, spec *Spec, stdio *execStreams) (*execProcess, error) {
	key := program{dir: spec.Command.Dir}
	if len(spec.Command.Args) > 0 {
		key.name = spec.Command.Args[0]
	}
	// A start that hangs holds a thread, and a probe would add one in each period.
	if earlier, ok := e.hung.Load(key); ok {
		select {
		case <-earlier.(chan struct{}):
		case <-ctx.Done():
			stdio.close()
			return nil, notBegun(ctx)
		}
	}
	var process *execProcess
	var err error
	started, cleaned := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(started)
		process, err = startExecProcess(spec, stdio.stdio, stdio.tty && stdio.socket == nil)
	}()
	select {
	case <-started:
		if err != nil {
			stdio.close()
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
		stdio.close()
	}()
	awaitBriefly(cleaned)
	return nil, notBegun(ctx)
}

func notBegun(ctx context.Context) error {
	return fmt.Errorf("%w: %w", provider.ErrExecNotBegun, context.Cause(ctx))
}

func awaitBriefly(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-time.After(abortTimeout):
		return false
	}
}
