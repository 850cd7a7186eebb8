package proc

import (
	"os"
	"syscall"
	"unsafe"
)

// HasSubreaper says whether BecomeSubreaper has any effect on this system.
const HasSubreaper = false

// Executable names the binary's file, which after an upgrade is the new version.
func Executable() (string, error) { return os.Executable() }

// SetName names the process after its first argument. On Linux, top would otherwise show "exe".
func SetName() {}

// BecomeSubreaper makes orphaned descendants this process's children, on Linux. It outlasts exec.
func BecomeSubreaper() error { return nil }

// DieWithParent has a child killed when the thread that forks it ends, on Linux.
func DieWithParent(*syscall.SysProcAttr) {}

// ForbidDumps has nothing to do: macOS has no core handlers.
func ForbidDumps() error { return nil }

// SetParentDeathSignal sets the signal that the process gets when its parent ends, on Linux. It is
// a setting of the calling thread, and zero clears it.
func SetParentDeathSignal(syscall.Signal) error { return nil }

// prepareThread clears the calling thread's signal mask. macOS cannot deny new privileges.
func prepareThread(bool) error {
	const setMask = 3
	var none uint32
	if _, _, errno := syscall.RawSyscall(syscall.SYS___PTHREAD_SIGMASK, setMask, uintptr(unsafe.Pointer(&none)), 0); errno != 0 {
		return os.NewSyscallError("clear the signal mask", errno)
	}
	return nil
}
func setThreadUmask(int) {}
