package keeper

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// ForbidDumps keeps Secrets out of a core dump, which a core handler takes
// whatever the limit. It lasts until exec. A process may still use its own
// /proc/self/exe and /proc/self/fd, but unless it is root, write no file there.
func ForbidDumps() error {
	return os.NewSyscallError("forbid core dumps", unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}

// setParentDeathSignal is a setting of the calling thread. Zero clears it.
func setParentDeathSignal(sig syscall.Signal) error {
	return os.NewSyscallError("set the parent-death signal", unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(sig), 0, 0, 0))
}
