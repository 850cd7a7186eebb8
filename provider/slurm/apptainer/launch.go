//go:build linux

package apptainer

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// The steps, one of which is the hidden command's argument.
const (
	stageStep = "stage"
	initStep  = "init"
	execStep  = "exec"
)

// The descriptors that the init step inherits through Apptainer, whose own stdio is not the container's.
const (
	// greetingFD is the socket on which greet sends. It cannot serve as the control socket, whose closing
	// says that the command runs, because Apptainer's processes hold it open too.
	greetingFD = 3 + iota
	binaryFD
	// stdinFD is followed by stdout and stderr.
	stdinFD
)

// plan is what the init and the exec step turn into. It holds the values of Secrets.
type plan struct {
	Command    proc.Command
	Privileges privileges

	// The rest is for the init step.

	// MountPaths has the place of each staged mount.
	MountPaths   []string
	ReadOnlyRoot bool
	// ImageVolumes stay writable in a read-only root.
	ImageVolumes []string
	GPU          bool
	TTY          bool
}

// launch returns only if the step failed.
func launch(args []string) int {
	// Capabilities and seccomp belong to the thread that calls exec.
	runtime.LockOSThread()
	if err := procio.CloseOnExecAll(); err != nil {
		return fail(os.Stderr, err)
	}
	switch {
	case len(args) != 1:
	case args[0] == stageStep:
		return fail(os.Stderr, stage(os.Stdin))
	case args[0] == initStep:
		control, err := greet()
		if err != nil {
			return fail(os.Stderr, err)
		}
		return fail(control, follow(control, becomeInit))
	case args[0] == execStep:
		control := os.NewFile(podexec.ControlFD, "control")
		return fail(control, follow(control, becomeCommand))
	}
	fmt.Fprintf(os.Stderr, "vkubelet %s is for a job's own use\n", commandName)
	return 2
}

func fail(out io.Writer, err error) int {
	_, _ = io.WriteString(out, err.Error())
	return proc.StartErrorCode
}

// greet sends the pod process the container's /proc and /dev/pts, and then a socket whose credentials
// tell the container's PID. The pod process cannot open them itself: FUSE refuses a process of an outer user namespace.
func greet() (*os.File, error) {
	procfs, procErr := os.Open("/proc")
	devpts, devptsErr := os.Open("/dev/pts")
	ours, theirs, err := procio.SocketPair()
	defer procio.Close(procfs, devpts, theirs)
	if err := errors.Join(procErr, devptsErr, err); err != nil {
		return nil, err
	}
	for _, file := range []*os.File{procfs, devpts, theirs} {
		if err := unix.Sendmsg(greetingFD, []byte{0}, unix.UnixRights(int(file.Fd())), nil, 0); err != nil {
			return nil, os.NewSyscallError("greet the pod process", err)
		}
	}
	return ours, nil
}

func follow(control io.Reader, become func(*plan) error) error {
	var p plan
	if err := json.NewDecoder(control).Decode(&p); err != nil {
		return fmt.Errorf("read the container's plan: %w", err)
	}
	return become(&p)
}

func becomeInit(p *plan) error {
	if os.Getpid() != 1 {
		return errors.New("the container has no PID namespace: apptainer.conf must have 'allow pid ns = yes'")
	}
	syscall.Umask(proc.Umask)
	if err := takeStdio(p.TTY); err != nil {
		return err
	}
	if err := arrangeRoot(p); err != nil {
		return err
	}
	if err := p.Privileges.filterCalls(); err != nil {
		return err
	}
	return becomeCommand(p)
}

// takeStdio leaves Apptainer's session and its stdio.
func takeStdio(tty bool) error {
	if _, err := unix.Setsid(); err != nil {
		return os.NewSyscallError("setsid", err)
	}
	stdio := [3]int{stdinFD, stdinFD + 1, stdinFD + 2}
	if tty {
		// The pod process has made the container's first terminal. Opening it makes it the session's.
		terminal, err := unix.Open("/dev/pts/0", unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return os.NewSyscallError("open the container's terminal", err)
		}
		stdio = [3]int{terminal, terminal, terminal}
	}
	for target, source := range stdio {
		if err := unix.Dup3(source, target, 0); err != nil {
			return os.NewSyscallError("dup3", err)
		}
	}
	return nil
}

func becomeCommand(p *plan) error {
	// The other threads keep their capabilities until exec, so the container must not get to trace this one.
	if err := proc.ForbidDumps(); err != nil {
		return err
	}
	if err := p.Privileges.limitCapabilities(); err != nil {
		return err
	}
	return p.Command.Become()
}
