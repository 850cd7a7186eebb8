package keeper

import (
	"errors"
	"io"
	"os"
	"slices"
	"syscall"
)

// Launcher is this binary, run to set up an exec's command and to start it.
type Launcher struct {
	// Args follow the binary's name.
	Args, Env []string
	Input     []byte
}

// The descriptors that a Launcher gets beside the command's stdio.
const (
	// LauncherControlFD brings the input, and takes the reason why the command did not
	// run. The launcher closes it once the command runs.
	LauncherControlFD = 3 + iota
	// LauncherExitFD takes the command's exit code as one byte, if the launcher outlives the command.
	LauncherExitFD
)

// start returns once the command runs. exit is the other end of LauncherExitFD.
func (l *Launcher) start(stdio [3]*os.File, tty bool, started func(pid int)) (pid int, exit *os.File, err error) {
	self, err := executable()
	if err != nil {
		return 0, nil, err
	}
	syscall.ForkLock.RLock()
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(ends[0])
		syscall.CloseOnExec(ends[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return 0, nil, os.NewSyscallError("socketpair", err)
	}
	control, theirControl := os.NewFile(uintptr(ends[0]), "control"), os.NewFile(uintptr(ends[1]), "control")
	defer closeFiles(control)
	exit, theirExit, err := os.Pipe()
	if err == nil {
		pid, err = syscall.ForkExec(self, slices.Concat(os.Args[:1], l.Args), &syscall.ProcAttr{
			Dir: "/", Env: l.Env,
			Files: []uintptr{stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd(), LauncherControlFD: theirControl.Fd(), LauncherExitFD: theirExit.Fd()},
			Sys:   &syscall.SysProcAttr{Setsid: true, Setctty: tty},
		})
	}
	closeFiles(theirControl, theirExit)
	if err != nil {
		closeFiles(exit)
		return 0, nil, err
	}
	started(pid)
	// A launcher that has died is reported by its exit code.
	_, _ = control.Write(l.Input)
	if reason, _ := io.ReadAll(control); len(reason) > 0 {
		closeFiles(exit)
		reap(pid)
		return 0, nil, errors.New(string(reason))
	}
	return pid, exit, nil
}

func reap(pid int) {
	for {
		if _, err := syscall.Wait4(pid, nil, 0, nil); !errors.Is(err, syscall.EINTR) {
			return
		}
	}
}

// reportedExit waits for what a launcher says of its command's end, if it says anything.
func reportedExit(exit *os.File) (code int, reported bool) {
	if exit == nil {
		return 0, false
	}
	defer closeFiles(exit)
	message := make([]byte, 1)
	n, _ := exit.Read(message)
	return int(message[0]), n == 1
}
