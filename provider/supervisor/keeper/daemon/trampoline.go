package daemon

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// The descriptors that a trampoline gets beside the task's stdio.
const (
	// gateFD supplies the command, once the keeper has recorded this process.
	gateFD = 3 + iota
	// failureFD takes the reason why the command did not run; exec closes it.
	failureFD
	// taskDirFD is the task's directory, locked.
	taskDirFD
)

// trampoline is a child of the keeper that runs this binary until it is sent a command to execute.
// That gives a host process a PID to record before its command can run.
type trampoline struct {
	main *mainProcess
	// gate and failure are the other ends of gateFD and failureFD.
	gate, failure *os.File
}

// createProcess creates and records a host process.
func (s *server) createProcess(t *task, spec *keeper.TaskRequest, dirLock *os.File) (startFunc, error) {
	defer s.acquireDisk()()
	createStdio := t.io.createFIFOs
	if spec.TTY {
		createStdio = t.io.createTerminal
	}
	stdio, err := createStdio(spec)
	defer procio.Close(stdio[:]...)
	if err != nil {
		return nil, err
	}
	child, err := s.processes.spawnTrampoline(spec, stdio, dirLock)
	if err != nil {
		return nil, err
	}
	t.main = child.main
	t.run.Process = t.main.id
	s.store.MarkProcess(t.id, t.main.id)
	if err := t.dir.WriteIntent(t.run); err != nil {
		_ = t.main.signal(syscall.SIGKILL)
		procio.Close(child.gate, child.failure)
		return nil, err
	}
	return func() string {
		return child.startWithin(&spec.Command, cmp.Or(spec.RuntimeTimeout, keeper.RuntimeTimeout))
	}, nil
}

// spawnTrampoline passes dirLock on, so that the lock is held until the command runs.
func (m *processManager) spawnTrampoline(spec *keeper.TaskRequest, stdio [3]*os.File, dirLock *os.File) (*trampoline, error) {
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
	info, err := proc.Lookup(pid)
	if err != nil {
		procio.Close(gate, failure)
		<-exits
		return nil, err
	}
	main := &mainProcess{processes: m, id: info.Identity, exits: exits, marker: spec.Marker}
	return &trampoline{main: main, gate: gate, failure: failure}, nil
}

// startWithin gives up on a trampoline that hangs, as on a dead mount. Once
// killed it runs nothing, even if it cannot end.
func (t *trampoline) startWithin(command *proc.Command, timeout time.Duration) (startError string) {
	result := make(chan string, 1)
	go func() { result <- t.start(command) }()
	select {
	case startError = <-result:
		return startError
	case <-time.After(timeout):
		_ = t.main.signal(syscall.SIGKILL)
		return fmt.Sprintf("the command did not start in %s", timeout)
	}
}

func (t *trampoline) start(command *proc.Command) (startError string) {
	defer procio.Close(t.failure)
	err := json.NewEncoder(t.gate).Encode(command)
	procio.Close(t.gate)
	if err != nil {
		<-t.main.exits
		return "the process ended before it could run the command"
	}
	reason, _ := io.ReadAll(t.failure)
	if len(reason) > 0 {
		<-t.main.exits
	}
	return string(reason)
}

// runTrampoline turns this process into a task's main process. It returns only if
// the command did not run.
func runTrampoline() int {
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
