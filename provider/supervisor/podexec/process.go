package podexec

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// execProcess is the child that Exec starts: the command, or an OCI runtime that runs it.
type execProcess struct {
	pid int
	// pidFile is where a runtime names the command, once that has begun. It is empty without a runtime.
	pidFile string
	// before lets a kill skip the processes that are older than the exec.
	before proc.ForkMark

	// running is cancelled when the process has exited, and status is set by then.
	running context.Context
	status  error
}

func startExecProcess(spec *Spec, stdio [3]*os.File, tty bool) (*execProcess, error) {
	cmd := spec.Command
	if err := cmd.Check(); err != nil {
		return nil, err
	}
	p := &execProcess{before: proc.MarkForks()}
	if spec.OCIRuntime {
		p.pidFile = filepath.Join(spec.Command.Dir, PIDFile)
	}
	var err error
	if spec.Detached {
		if cmd, err = wrapInAwait(cmd); err != nil {
			return nil, err
		}
	}
	forget := func() {}
	started := func(pid int) {
		forget = recordExec(spec.RecordDir, pid)
		proc.SetOOMScoreAdj(pid, spec.OOMScoreAdj)
	}
	var exit *os.File
	if spec.Launcher != nil {
		p.pid, exit, err = spec.Launcher.start(stdio, tty, started)
	} else if p.pid, err = cmd.Start(stdio, tty); err == nil {
		started(p.pid)
	}
	if err != nil {
		forget()
		return nil, err
	}
	running, exited := context.WithCancel(context.Background())
	p.running = running
	go func() {
		defer exited()
		defer forget()
		code, reported := reportedExit(exit)
		if !reported {
			p.status = p.wait()
			return
		}
		go func() { _, _, _ = proc.Wait(p.pid, 0) }()
		if code != 0 {
			p.status = &provider.ExitError{Code: code}
		}
	}()
	return p, nil
}

func (p *execProcess) isRuntime() bool { return p.pidFile != "" }

func (p *execProcess) wait() error {
	for {
		switch _, status, err := proc.Wait(p.pid, syscall.WUNTRACED); {
		case err != nil:
			return err
		case status.Exited() || status.Signaled():
			return p.exitError(status)
		case p.isRuntime():
			// A stopped runtime does not reap the command, and until it does the container cannot end.
			_ = syscall.Kill(p.pid, syscall.SIGCONT)
		}
	}
}

// exitError tells the command's failure from the runtime's. A runtime reports a signal that ended
// the command as an exit code, so a signal in status is the runtime's own.
func (p *execProcess) exitError(status syscall.WaitStatus) error {
	switch code := proc.ExitCode(status); {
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

// runtimeFailed reports, after the exit, whether the command may still run with nothing waiting for it.
func (p *execProcess) runtimeFailed() bool {
	_, commandFailed := errors.AsType[*provider.ExitError](p.status)
	return p.status != nil && !commandFailed
}

// commandPID is zero until the command has begun.
func (p *execProcess) commandPID() int {
	if !p.isRuntime() {
		return p.pid
	}
	pid, _ := proc.ReadPIDFile(p.pidFile)
	return pid
}

// kill ends every process of the exec.
func (p *execProcess) kill() {
	p.killSessions(0)
	// This works even if the process table could not be read.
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
	if !p.hasExited() {
		_ = syscall.Kill(p.pid, syscall.SIGKILL)
	}
}

// killSessions looks only at the processes that are younger than the exec.
func (p *execProcess) killSessions(spared int) {
	sessions := sessionSet{p.pid: true}
	_ = (&proc.Killer{Since: p.before}).KillAll(func(table *proc.Table) []proc.Info {
		sessions.add(p.commandPID())
		return slices.DeleteFunc(sessions.members(table), func(member proc.Info) bool { return member.PID == spared })
	})
}

// sessionSet holds the IDs of sessions.
type sessionSet map[int]bool

// add ignores zero, which stands for a session in another PID namespace, or none.
func (s sessionSet) add(session int) { s[session] = session > 0 }

// members returns the sessions' processes and their descendants. It adds the
// sessions that those began, as the command of an OCI runtime's exec does.
func (s sessionSet) members(table *proc.Table) []proc.Info {
	found := table.Subtrees(func(p proc.Info) bool { return s[p.Session] }, nil)
	for _, p := range found {
		s.add(p.Session)
	}
	return found
}

func (p *execProcess) hasExited() bool { return p.running.Err() != nil }

// interrupt ends an exec whose context has ended, and returns the result of Exec.
func (p *execProcess) interrupt(ctx context.Context) error {
	pid := p.commandPID()
	if pid == 0 {
		p.kill()
		return notBegun(ctx)
	}
	info, err := proc.Lookup(pid)
	commandExited := p.hasExited() || info.Zombie || errors.Is(err, syscall.ESRCH)
	if commandExited && !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		p.killLeader()
		return context.Cause(ctx)
	}
	// A runtime is left to reap the command. It reports the exit code only once the children are gone.
	p.killCommand()
	if !awaitBriefly(p.running.Done()) {
		p.kill()
	} else if commandExited {
		return p.status
	}
	return context.Cause(ctx)
}

// An agent that is killed leaves its execs running, with nobody to time them out.
// The next agent ends them, before it starts any of its own.

// recordExec makes a symbolic link in dir, named after the process. A disk that
// has no room for it must not fail the command.
func recordExec(dir string, pid int) (forget func()) {
	link := filepath.Join(dir, strconv.Itoa(pid))
	if dir == "" || os.Symlink(incarnation(pid), link) != nil {
		return func() {}
	}
	return func() { _ = os.Remove(link) }
}

// incarnation tells a process from any other that has its PID, in any boot. It is empty if there is
// no such process.
func incarnation(pid int) string {
	info, err := proc.Lookup(pid)
	if err != nil {
		return ""
	}
	boot, _ := proc.BootID()
	return fmt.Sprint(boot, "-", info.Start)
}

// KillRecorded kills the commands that are recorded in dir, a Spec's RecordDir, with their
// sessions. It leaves dir empty.
func KillRecorded(dir string) error {
	// An unreadable directory counts as empty.
	records, _ := os.ReadDir(dir)
	sessions := sessionSet{}
	for _, record := range records {
		pid, _ := strconv.Atoi(record.Name())
		if recorded, err := os.Readlink(filepath.Join(dir, record.Name())); err == nil && recorded == incarnation(pid) {
			sessions.add(pid)
		}
	}
	var err error
	if len(sessions) > 0 {
		err = new(proc.Killer).KillAll(sessions.members)
	}
	return errors.Join(err, os.RemoveAll(dir), os.Mkdir(dir, 0o700))
}

// KillRuntimeExecs kills each OCI runtime's exec whose PID file is below dir, with its command. A
// stopped one would keep its container from ever ending.
func KillRuntimeExecs(dir string) error {
	isExec := func(pid int) bool {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		args := strings.Split(string(line), "\x00")
		return slices.Contains(args, "exec") && slices.ContainsFunc(args, func(arg string) bool {
			return strings.HasPrefix(arg, dir+"/") && filepath.Base(arg) == PIDFile
		})
	}
	sessions := sessionSet{}
	return new(proc.Killer).KillAll(func(table *proc.Table) []proc.Info {
		for _, p := range table.ByPID {
			if p.Session == p.PID && isExec(p.PID) {
				sessions.add(p.PID)
			}
		}
		return sessions.members(table)
	})
}
