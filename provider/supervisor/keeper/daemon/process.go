package daemon

import (
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// mainProcess is a task's main process, however it was launched. The rest of
// the keeper records, watches and logs a task through this alone.
type mainProcess interface {
	// exited delivers one value.
	exited() <-chan proc.Exit
	// signal does nothing to a process that has ended.
	signal(syscall.Signal) error
	// killLeftovers kills the processes that the main process left behind.
	killLeftovers()
}

// createdProcess is a main process that exists, and has yet to run its command.
type createdProcess interface {
	mainProcess
	// start lets the command run, and returns the reason if it cannot. The process has then ended.
	start() (startError string)
	// abort ends the process without running the command.
	abort()
}

// processManager launches tasks as plain processes, and finds their descendants.
type processManager struct {
	reaper *reaper
	killer *proc.Killer
	log    *slog.Logger
	// hasContainers is set by the first container: from then on, an orphan may be
	// a runtime's or a container's.
	hasContainers atomic.Bool
}

// create starts a trampoline, which inherits dirLock.
func (m *processManager) create(spec *keeper.TaskRequest, stdio [3]*os.File, dirLock *os.File) (*hostProcess, error) {
	self, err := proc.Executable()
	if err != nil {
		return nil, err
	}
	gateIn, gate, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer procio.Close(gateIn)
	failure, failureOut, err := os.Pipe()
	if err != nil {
		procio.Close(gate)
		return nil, err
	}
	defer procio.Close(failureOut)

	pid, exits, err := m.reaper.spawn(self, []string{os.Args[0], keeper.CommandName, launchMode}, &syscall.ProcAttr{
		Files: []uintptr{
			stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd(),
			gateFD: gateIn.Fd(), failureFD: failureOut.Fd(), taskDirFD: dirLock.Fd(),
		},
		Sys: &syscall.SysProcAttr{Setsid: true, Setctty: spec.TTY},
	})
	if err != nil {
		procio.Close(gate, failure)
		return nil, err
	}
	proc.SetOOMScoreAdj(pid, 0)
	started := &hostProcess{processes: m, marker: spec.Marker, exits: exits, command: &spec.Command, gate: gate, failure: failure}
	info, err := proc.Lookup(pid)
	if err != nil {
		started.abort()
		return nil, err
	}
	started.id = info.Identity
	return started, nil
}

// hostProcess is a main process that this keeper launched.
type hostProcess struct {
	processes *processManager
	id        proc.Identity
	marker    string
	exits     <-chan proc.Exit

	command       *proc.Command
	gate, failure *os.File
}

func (p *hostProcess) exited() <-chan proc.Exit { return p.exits }
func (p *hostProcess) killLeftovers()           { p.processes.killLeftovers(p.id, p.marker, true) }

func (p *hostProcess) start() string {
	defer procio.Close(p.failure)
	err := json.NewEncoder(p.gate).Encode(p.command)
	procio.Close(p.gate)
	p.command = nil
	if err != nil {
		<-p.exits
		return "the process ended before it could run the command"
	}
	reason, _ := io.ReadAll(p.failure)
	if len(reason) > 0 {
		<-p.exits
	}
	return string(reason)
}

func (p *hostProcess) abort() {
	procio.Close(p.gate, p.failure)
	<-p.exits
}

func (p *hostProcess) signal(sig syscall.Signal) error {
	send := func(sig syscall.Signal) error { return p.processes.reaper.signal(p.id.PID, sig) }
	if sig == syscall.SIGKILL && !proc.HasSubreaper {
		return p.processes.killTree(p.id, send)
	}
	return send(sig)
}

// killTree kills a main process whose orphans would not come to this keeper. It stops the process
// first, so that its descendants can still be found by their parents.
func (m *processManager) killTree(main proc.Identity, send func(syscall.Signal) error) error {
	if err := send(syscall.SIGSTOP); err != nil {
		return err
	}
	err := m.killer.KillAll(func(table *proc.Table) []proc.Info {
		if !table.Has(main) {
			return nil
		}
		return table.Subtrees(func(p proc.Info) bool { return p.Parent == main.PID }, nil)
	})
	return errors.Join(err, send(syscall.SIGKILL))
}

// killLeftovers kills what an ended main process left: the orphans that this keeper inherited, the
// processes with its marker and, if bySession, its session.
func (m *processManager) killLeftovers(main proc.Identity, marker string, bySession bool) {
	self := os.Getpid()
	isOtherTask := func(p proc.Info) bool { return p.Parent == self && m.reaper.tracks(p.PID) }
	isLeftover := func(p proc.Info) bool {
		return p.Parent == self && !m.hasContainers.Load() ||
			p.Start >= main.Start && (bySession && p.Session == main.PID || p.HasEnv(marker))
	}
	for range maxLeftoverScans {
		orphans := m.reaper.collect()
		if err := m.killer.KillAll(func(table *proc.Table) []proc.Info {
			return table.Subtrees(isLeftover, isOtherTask)
		}); err != nil {
			m.log.Warn("could not end all processes of a task", "pid", main.PID, "error", err)
			return
		}
		// An orphan that ended during a scan may have left a child that the scan missed.
		if m.reaper.collect() == orphans {
			return
		}
	}
}

// maxLeftoverScans bounds killLeftovers while other tasks keep leaving orphans.
const maxLeftoverScans = 20

// The descriptors that a trampoline gets beside the task's stdio.
const (
	// gateFD supplies the command, once the keeper has recorded this process.
	gateFD = 3 + iota
	// failureFD takes the reason why the command did not run; exec closes it.
	failureFD
	// taskDirFD is the task's directory, locked.
	taskDirFD
)

// trampoline turns this process into a task's main process. It returns only if
// the command did not run.
func trampoline() int {
	// Several of the settings belong to the thread that calls exec.
	runtime.LockOSThread()
	// Exec resets the signals that have a handler, and keeps ignored ones ignored.
	signal.Notify(make(chan os.Signal, 1))

	var cmd proc.Command
	if err := json.NewDecoder(os.NewFile(gateFD, "gate")).Decode(&cmd); err != nil {
		// The keeper died or gave up. Without its intent the task can start again.
		_ = unix.Unlinkat(taskDirFD, keeper.IntentFile, 0)
		return proc.StartErrorCode
	}
	_, _ = os.NewFile(failureFD, "failure").WriteString(cmd.Become().Error())
	return proc.StartErrorCode
}
