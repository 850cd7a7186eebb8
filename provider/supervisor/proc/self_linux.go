package proc

import (
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// HasSubreaper says whether BecomeSubreaper has any effect on this system.
const HasSubreaper = true

// Executable names the running binary, even if its file was replaced or deleted.
func Executable() (string, error) { return "/proc/self/exe", nil }

// SetName names the process after its first argument. On Linux, top would otherwise show "exe".
func SetName() { _ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0) }

// BecomeSubreaper makes orphaned descendants this process's children, on Linux. It outlasts exec.
func BecomeSubreaper() error {
	return os.NewSyscallError("become a subreaper", unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
}

// DieWithParent has a child killed when the thread that forks it ends, on Linux.
func DieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGKILL }

// ForbidDumps keeps Secrets out of a core dump, which a core handler takes
// whatever the limit. It lasts until exec. A process may still use its own
// /proc/self/exe and /proc/self/fd, but unless it is root, write no file there.
func ForbidDumps() error {
	return os.NewSyscallError("forbid core dumps", unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}

// SetParentDeathSignal sets the signal that the process gets when its parent ends, on Linux. It is
// a setting of the calling thread, and zero clears it.
func SetParentDeathSignal(sig syscall.Signal) error {
	return os.NewSyscallError("set the parent-death signal", unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(sig), 0, 0, 0))
}

// prepareThread sets, for good, what a command inherits from the calling thread.
func prepareThread(noNewPrivileges bool) error {
	// Kernels that refuse this have no ambient capabilities.
	_ = unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)
	if noNewPrivileges {
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return os.NewSyscallError("set no_new_privs", err)
		}
	}
	return os.NewSyscallError("clear the signal mask", unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{}, nil))
}

// setThreadUmask leaves the other threads' mask alone, or does nothing where
// seccomp forbids that.
func setThreadUmask(mask int) {
	if unix.Unshare(unix.CLONE_FS) == nil {
		unix.Umask(mask)
	}
}
