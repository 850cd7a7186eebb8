//go:build linux

package apptainer

import (
	"errors"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// shieldHelpers blocks SIGTERM in Apptainer's children but the container. They serve its root
// file system through FUSE, and would unmount it when Slurm sends that signal to every process of the job.
// Apptainer resets the signals of what it starts, so no mask can be handed down to them.
func shieldHelpers(apptainer, container int) error {
	all, err := proc.List()
	for _, p := range all {
		if p.Parent == apptainer && p.PID != container {
			proc.OnOwnThread(func() { err = errors.Join(err, blockTermination(p.PID)) })
		}
	}
	return err
}

// blockTermination changes the mask of a process's first thread. libfuse's others block SIGTERM already.
func blockTermination(pid int) error {
	if err := unix.PtraceSeize(pid); err != nil {
		return os.NewSyscallError("ptrace", err)
	}
	defer func() { _ = unix.PtraceDetach(pid) }()
	if err := unix.PtraceInterrupt(pid); err != nil {
		return os.NewSyscallError("ptrace", err)
	}
	if _, _, err := proc.Wait(pid, unix.WALL); err != nil {
		return err
	}
	mask := uint64(1) << (syscall.SIGTERM - 1)
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SETSIGMASK, uintptr(pid), unsafe.Sizeof(mask), uintptr(unsafe.Pointer(&mask)), 0, 0)
	if errno != 0 {
		return os.NewSyscallError("ptrace", errno)
	}
	return nil
}
