package procio

import (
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
