package keeper

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// OpenProcFile opens a file that tells of a process's memory, such as /proc/7/environ.
// In a container, root lacks the CAP_SYS_PTRACE that another user's would take, and so
// opens it as that user.
func OpenProcFile(path string) (fd int, err error) {
	open := func() (int, error) { return unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0) }
	fd, err = open()
	var owner unix.Stat_t
	if !errors.Is(err, unix.EACCES) || os.Geteuid() != 0 || unix.Stat(filepath.Dir(path), &owner) != nil || owner.Uid == 0 {
		return fd, err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var onParentDeath int32
	_, _, _ = unix.Syscall(unix.SYS_PRCTL, unix.PR_GET_PDEATHSIG, uintptr(unsafe.Pointer(&onParentDeath)), 0)
	// These calls report no failure. The second open would.
	_, _ = unix.Setfsgid(int(owner.Gid)), unix.Setfsuid(int(owner.Uid))
	fd, err = open()
	_, _ = unix.Setfsuid(0), unix.Setfsgid(os.Getegid())
	// A change of user resets both.
	_, _ = ForbidDumps(), setParentDeathSignal(unix.Signal(onParentDeath))
	return fd, err
}
