package procio

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

const (
	getTermios, setTermios = unix.TCGETS, unix.TCSETS
	descriptorDir          = "/proc/self/fd"
)

// openSlave opens the other end of a terminal whose name is in another mount namespace.
func openSlave(master int) (*os.File, error) {
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
	if errno != 0 {
		return nil, os.NewSyscallError("open the terminal's other end", errno)
	}
	return os.NewFile(fd, "terminal"), nil
}

// OpenTerminalIn is OpenTerminal for another devpts than the caller's own, given as an open folder.
func OpenTerminalIn(devpts *os.File) (master, slave *os.File, err error) {
	fd, err := unix.Openat(int(devpts.Fd()), "ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("open a terminal", err)
	}
	if err := unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0); err != nil {
		return nil, nil, errors.Join(os.NewSyscallError("unlock the terminal", err), unix.Close(fd))
	}
	return adoptTerminal(fd)
}
