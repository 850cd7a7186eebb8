package keeper

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"

	"github.com/vkubelet/vkubelet/provider"
)

// execProcess is the child that Exec starts: the command, or an OCI runtime that runs it.
type execProcess struct {
	pid int
	// pidFile is where a runtime names the command, once that has begun. It is empty without a runtime.
	pidFile string
	// before precedes every process of the exec.
	before forkMark

	exited chan struct{}
	// status is set when exited is closed.
	status error
}

func startExecProcess(spec *Spec, stdio [3]*os.File, tty bool) (*execProcess, error) {
	cmd := spec.command()
	if err := cmd.check(); err != nil {
		return nil, err
	}
	p := &execProcess{before: markForks(), exited: make(chan struct{})}
	if spec.Bundle != "" {
		p.pidFile = filepath.Join(spec.Dir, ExecPIDFile)
	}
	var err error
	if spec.Detached {
		if cmd, err = underWaiter(cmd); err != nil {
			return nil, err
		}
	}
	forget := func() {}
	started := func(pid int) {
		forget = recordExec(spec.ExecRecords, pid)
		setOOMScore(pid, spec.OOMScoreAdj)
	}
	var exit *os.File
	if spec.Launcher != nil {
		p.pid, exit, err = spec.Launcher.start(stdio, tty, started)
	} else if p.pid, err = startCommand(&cmd, stdio, tty); err == nil {
		started(p.pid)
	}
	if err != nil {
		forget()
		return nil, err
	}
	go func() {
		defer close(p.exited)
		defer forget()
		code, reported := reportedExit(exit)
		if !reported {
			p.status = p.wait()
			return
		}
		go reap(p.pid)
		if code != 0 {
			p.status = &provider.ExitError{Code: code}
		}
	}()
	return p, nil
}

// startCommand forks from a thread of its own, whose settings the command inherits.
func startCommand(cmd *command, stdio [3]*os.File, tty bool) (pid int, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		// The thread stays locked, so that it ends with this goroutine.
		runtime.LockOSThread()
		if err = confineThread(cmd.NoNewPrivileges); err != nil {
			return
		}
		setThreadUmask(taskUmask)
		attr := &syscall.ProcAttr{
			Dir:   cmd.Dir,
			Env:   cmd.Env,
			Files: []uintptr{stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd()},
			Sys:   &syscall.SysProcAttr{Setsid: true, Setctty: tty, Credential: cmd.credential()},
		}
		err = cmd.search(func(path string) (err error) {
			pid, err = syscall.ForkExec(path, cmd.Args, attr)
			return err
		})
	}()
	<-done
	return pid, err
}

func (p *execProcess) isRuntime() bool { return p.pidFile != "" }

func (p *execProcess) wait() error {
	for {
		var status syscall.WaitStatus
		_, err := syscall.Wait4(p.pid, &status, syscall.WUNTRACED, nil)
		switch {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return os.NewSyscallError("wait", err)
		case status.Exited() || status.Signaled():
			return p.judge(status)
		case p.isRuntime():
			// A stopped runtime does not reap the command, and until it does the container cannot end.
			_ = syscall.Kill(p.pid, syscall.SIGCONT)
		}
	}
}

// judge relies on this: a runtime reports a signal that ended the command as an exit code.
func (p *execProcess) judge(status syscall.WaitStatus) error {
	switch code := ExitCode(status); {
	case code == 0:
		return nil
	case p.isRuntime() && status.Signaled():
		return fmt.Errorf("the OCI runtime was ended by a signal: %s", status.Signal())
	case p.commandPID() == 0:
		return fmt.Errorf("the OCI runtime ended with code %d and reported no command", code)
	default:
		return &provider.ExitError{Code: code}
	}
}

// runtimeFailed is for after the exit. The command may then run on with nobody to wait for it.
func (p *execProcess) runtimeFailed() bool {
	_, commandFailed := errors.AsType[*provider.ExitError](p.status)
	return p.status != nil && !commandFailed
}

// commandPID is zero until the command has begun.
func (p *execProcess) commandPID() int {
	if !p.isRuntime() {
		return p.pid
	}
	pid, _ := readPID(p.pidFile)
	return pid
}

// phase is that of the command.
func (p *execProcess) phase() Phase {
	pid := p.commandPID()
	if pid == 0 {
		return Absent
	}
	if info, err := lookUpProcess(pid); isClosed(p.exited) || info.zombie || errors.Is(err, syscall.ESRCH) {
		return Exited
	}
	return Running
}

// kill ends every process of the exec.
func (p *execProcess) kill() {
	p.killSessions(0)
	// The process table may have been out of reach.
	p.killLeader()
}

// killCommand ends every process of the exec but a runtime.
func (p *execProcess) killCommand() {
	if p.isRuntime() {
		p.killSessions(p.pid)
	} else {
		p.kill()
	}
}

func (p *execProcess) killLeader() {
	if !isClosed(p.exited) {
		_ = syscall.Kill(p.pid, syscall.SIGKILL)
	}
}

// killSessions looks only at the processes that are younger than the exec.
func (p *execProcess) killSessions(spared int) {
	sessions := sessionSet{p.pid: true}
	_ = (&killer{since: p.before}).killAll(func(table *processTable) []processInfo {
		sessions.add(p.commandPID())
		return slices.DeleteFunc(sessions.members(table), func(member processInfo) bool { return member.PID == spared })
	})
}

// sessionSet holds the IDs of sessions.
type sessionSet map[int]bool

// add ignores zero, which stands for a session that is out of sight.
func (s sessionSet) add(session int) { s[session] = session > 0 }

// members returns the sessions' processes and their descendants. It adds the
// sessions that those began, as the command of an OCI runtime's exec does.
func (s sessionSet) members(table *processTable) []processInfo {
	found := table.subtrees(func(p processInfo) bool { return s[p.session] }, nil)
	for _, p := range found {
		s.add(p.session)
	}
	return found
}
