// Package child runs background programs that end with their parent.
package child

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// Process is a started program.
type Process struct {
	cmd  *exec.Cmd
	log  string
	done chan struct{}
}

// CommandIn is exec.Command in the network namespace at a path, or in the caller's if that is empty.
func CommandIn(netns, program string, args ...string) *exec.Cmd {
	if netns == "" {
		return exec.Command(program, args...)
	}
	return exec.Command("nsenter", append([]string{"--net=" + netns, program}, args...)...)
}

// Start runs cmd with its output appended to the file log. The program gets a
// process group of its own, so that Ctrl-C reaches the parent alone and the parent
// decides the order in which things stop.
func Start(cmd *exec.Cmd, log string) (*Process, error) { return StartAfter(nil, cmd, log) }

// StartAfter is Start from a thread on which restrict, unless it is nil, has run.
func StartAfter(restrict func() error, cmd *exec.Cmd, log string) (*Process, error) {
	out, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer out.Close()
	cmd.Stdout, cmd.Stderr = out, out
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid = true
	dieWithParent(cmd.SysProcAttr)

	p := &Process{cmd: cmd, log: log, done: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The kernel takes the end of the starting thread for the parent's death.
		runtime.LockOSThread()
		defer close(p.done)
		if restrict == nil {
			defer runtime.UnlockOSThread()
		} else if err := restrict(); err != nil {
			started <- err
			return
		}
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // ExitCode has the outcome.
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// PID is the program's process ID.
func (p *Process) PID() int32 { return int32(p.cmd.Process.Pid) }

// Done is closed once the program has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Running reports whether the program has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// ExitCode waits for the program's end. It is -1 after death by a signal.
func (p *Process) ExitCode() int {
	<-p.done
	return p.cmd.ProcessState.ExitCode()
}

// Signal sends a signal, and waits for nothing.
func (p *Process) Signal(sig os.Signal) error { return p.cmd.Process.Signal(sig) }

// Kill sends SIGKILL and waits for the program's end.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // Fails only if it has ended already.
	<-p.done
}

// Stop sends SIGTERM and waits for the program's end, by force after patience.
func (p *Process) Stop(patience time.Duration) {
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // Fails only if it has ended already.
	select {
	case <-p.done:
	case <-time.After(patience):
		p.Kill()
	}
}

// Await calls ready until it returns nil. It gives up, quoting the program's log,
// if the program or ctx ends first.
func (p *Process) Await(ctx context.Context, ready func(context.Context) error) error {
	name := filepath.Base(p.cmd.Path)
	for {
		err := ready(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-p.done:
			return fmt.Errorf("%s ended (%s); its last output:\n%s", name, p.cmd.ProcessState, Tail(p.log, 20))
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w (%w); its last output:\n%s", name, ctx.Err(), err, Tail(p.log, 20))
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// Tail returns a log's last lines, or why it cannot be read.
func Tail(log string, lines int) string {
	text, err := os.ReadFile(log)
	if err != nil {
		return err.Error()
	}
	all := strings.Split(strings.TrimSpace(string(text)), "\n")
	return strings.Join(all[max(0, len(all)-lines):], "\n")
}
