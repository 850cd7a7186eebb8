package launch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// enterMode is the argument of a launcher's child, which confines itself.
const enterMode = "--enter"

// Main is the hidden command, and returns its exit code. args follow its name.
func Main(args []string) int {
	// Namespaces, Landlock and seccomp belong to the thread that calls exec.
	runtime.LockOSThread()
	switch {
	case len(args) == 1 && args[0] == enterMode:
		control := inherit(podexec.ControlFD)
		return fail(control, enter(control))
	case len(args) == 1:
		control := inherit(podexec.ControlFD)
		plan, err := decode(control)
		if err != nil {
			return fail(control, err)
		}
		return run(plan, control, inherit(podexec.ExitFD))
	case len(args) == 2:
		// It is opened now, as a later user could not.
		failure, err := createLocked(failureFile(args[1]))
		if err != nil {
			return fail(os.Stderr, err)
		}
		plan, err := Load(args[1])
		if err != nil {
			return fail(failure, err)
		}
		return run(plan, failure, nil)
	}
	fmt.Fprintln(os.Stderr, "vkubelet launch is for the agent's own use")
	return 2
}

func createLocked(path string) (*os.File, error) {
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	return file, errors.Join(unix.Flock(int(file.Fd()), unix.LOCK_EX), os.Rename(file.Name(), path))
}

func inherit(fd int) *os.File {
	syscall.CloseOnExec(fd)
	return os.NewFile(uintptr(fd), "the parent's descriptor")
}

func fail(failure io.Writer, err error) int {
	_, _ = io.WriteString(failure, err.Error())
	return proc.StartErrorCode
}

// run closes failure once the command runs. exit is set for an exec.
func run(plan *Plan, failure, exit *os.File) int {
	if plan.Policy == nil {
		return fail(failure, become(plan))
	}
	child, err := startConfined(plan)
	if err != nil {
		return fail(failure, err)
	}
	_ = failure.Close()
	return child.wait(exit)
}

// become returns only if the command did not run.
func become(plan *Plan) error {
	if err := joinCgroups(plan.Cgroups); err != nil {
		return err
	}
	if plan.Account != nil {
		// As a slave, the namespace still gets what the host mounts later.
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return os.NewSyscallError("make a mount namespace", err)
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
			return os.NewSyscallError("detach the mount namespace", err)
		}
		if err := nameUser(plan); err != nil {
			return err
		}
	}
	return plan.execute()
}

// execute replaces the process with the command, or returns why it cannot.
func (p *Plan) execute() error {
	command := p.command()
	err := command.Become()
	if p.Confidential {
		return errors.New(proc.Withhold(err.Error()))
	}
	return err
}

// joinCgroups comes after the Go runtime's start, whose memory is then not the container's.
func joinCgroups(dirs []string) error {
	for _, dir := range dirs {
		if err := os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0); err != nil {
			return fmt.Errorf("join the container's cgroup: %w", err)
		}
	}
	return nil
}

// enter is the launcher's child. It returns only if the command did not run.
func enter(control *os.File) error {
	// This copy only holds the place, and must not keep the launcher waiting.
	syscall.CloseOnExec(listenerFD)
	plan, err := decode(control)
	if err != nil {
		return err
	}
	if err := joinCgroups(plan.Cgroups); err != nil {
		return err
	}
	if plan.Account != nil {
		if err := nameUser(plan); err != nil {
			return err
		}
	}
	listener, err := plan.Policy.Enter()
	if err != nil {
		return err
	}
	if err := unix.Dup3(listener, listenerFD, unix.O_CLOEXEC); err != nil {
		return os.NewSyscallError("dup3", err)
	}
	if _, err := control.Write([]byte{entered}); err != nil {
		return err
	}
	if _, err := control.Read(make([]byte, 1)); err != nil {
		return errors.New("the launcher has gone")
	}
	return plan.execute()
}
