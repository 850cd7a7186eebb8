package podexec

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"slices"
	"syscall"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// Launcher is this binary, run to set up an exec's command and to start it.
type Launcher struct {
	// Args follow the binary's name.
	Args, Env []string
	Input     []byte
	// Entry, if set, takes the launcher into a container.
	Entry *Entry
}

// Entry is a program, such as nsenter, that turns into a Launcher without forking.
type Entry struct {
	// Args stand in for the binary's name. The first is an absolute path.
	Args []string
	// Files are the descriptors from EntryFD on.
	Files []*os.File
	// PrepareThread is called on the thread that then forks and ends.
	PrepareThread func() error
}

// The descriptors that a Launcher gets beside the command's stdio.
const (
	// ControlFD supplies the Input, and takes the reason why the command did not run. The launcher
	// closes it once the command runs.
	ControlFD = 3 + iota
	// ExitFD takes the command's exit code as one byte, if the launcher outlives the command.
	ExitFD
	// EntryFD is the first of an Entry's Files.
	EntryFD
)

// start returns once the command runs. exit is the other end of ExitFD.
func (l *Launcher) start(stdio [3]*os.File, tty bool, started func(pid int)) (pid int, exit *os.File, err error) {
	control, theirControl, err := procio.SocketPair()
	if err != nil {
		return 0, nil, err
	}
	defer procio.Close(control)
	exit, theirExit, err := os.Pipe()
	if err == nil {
		pid, err = l.fork(&syscall.ProcAttr{
			Dir: "/", Env: l.Env,
			Files: []uintptr{stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd(), ControlFD: theirControl.Fd(), ExitFD: theirExit.Fd()},
			Sys:   &syscall.SysProcAttr{Setsid: true, Setctty: tty},
		})
	}
	procio.Close(theirControl, theirExit)
	if err != nil {
		procio.Close(exit)
		return 0, nil, err
	}
	started(pid)
	// A launcher that has died is reported by its exit code.
	_, _ = control.Write(l.Input)
	if reason, _ := io.ReadAll(control); len(reason) > 0 {
		procio.Close(exit)
		_, _, _ = proc.Wait(pid, 0)
		return 0, nil, errors.New(string(reason))
	}
	return pid, exit, nil
}

func (l *Launcher) fork(attr *syscall.ProcAttr) (pid int, err error) {
	if l.Entry == nil {
		self, err := proc.Executable()
		if err != nil {
			return 0, err
		}
		return syscall.ForkExec(self, slices.Concat(os.Args[:1], l.Args), attr)
	}
	for _, file := range l.Entry.Files {
		attr.Files = append(attr.Files, file.Fd())
	}
	proc.OnOwnThread(func() {
		if err = l.Entry.PrepareThread(); err == nil {
			pid, err = syscall.ForkExec(l.Entry.Args[0], slices.Concat(l.Entry.Args, l.Args), attr)
		}
	})
	return pid, err
}

// reportedExit waits for a launcher to report its command's exit code, or to end without doing so.
func reportedExit(exit *os.File) (code int, reported bool) {
	if exit == nil {
		return 0, false
	}
	defer procio.Close(exit)
	message := make([]byte, 1)
	n, _ := exit.Read(message)
	return int(message[0]), n == 1
}

// In the foreground, crun's exec waits for every orphan that comes to it, and in the
// host's PID namespace the command's daemons do. So there crun detaches, and this
// binary stands in as the command's parent.

// AwaitMode follows "keeper" in the arguments with which this binary must call Await.
const AwaitMode = "await"

// wrapInAwait wraps an OCI runtime's detached exec, so that Await runs it.
func wrapInAwait(cmd proc.Command) (proc.Command, error) {
	self, err := proc.Executable()
	cmd.Args = slices.Concat([]string{self, "keeper", AwaitMode}, cmd.Args)
	return cmd, err
}

// Await runs the runtime, and returns the exit code of the command that it leaves behind.
func Await(args []string) (int, error) {
	proc.SetName()
	if err := proc.BecomeSubreaper(); err != nil {
		return 0, err
	}
	runtime := exec.Command(args[0], args[1:]...)
	runtime.Stdin, runtime.Stdout, runtime.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := runtime.Run(); runtime.ProcessState == nil {
		return 0, err
	}
	command, err := proc.ReadPIDFile(PIDFile)
	if err != nil {
		return max(runtime.ProcessState.ExitCode(), 1), nil //nolint:nilerr // The runtime has said why.
	}
	for {
		if pid, status, err := proc.Wait(-1, 0); err != nil || pid == command {
			return proc.ExitCode(status), err
		}
	}
}
