package procio

import (
	"context"
	"fmt"
	"os"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
)

// OpenTerminal returns a pty's pollable master and its other end.
func OpenTerminal() (master, slave *os.File, err error) {
	blocking, slave, err := pty.Open()
	if err != nil {
		return nil, nil, fmt.Errorf("open a terminal: %w", err)
	}
	defer Close(blocking)
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		master, err = Pollable(fd, blocking.Name())
	}
	if err != nil {
		Close(slave)
		return nil, nil, fmt.Errorf("open a terminal: %w", err)
	}
	return master, slave, nil
}

// Resize does what pty.Setsize does, but leaves master pollable.
func Resize(master *os.File, size provider.TerminalSize) {
	if raw, err := master.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Height, Col: size.Width})
		})
	}
}

// FollowResizes calls apply with each size until the channel is closed or ctx ends.
func FollowResizes(ctx context.Context, sizes <-chan provider.TerminalSize, apply func(provider.TerminalSize)) {
	for {
		select {
		case size, ok := <-sizes:
			if !ok {
				return
			}
			apply(size)
		case <-ctx.Done():
			return
		}
	}
}

// MakeInputRaw turns off a terminal's input processing. It leaves output processing on, because
// runc relies on this terminal to add carriage returns.
func MakeInputRaw(slave *os.File) error {
	settings, err := unix.IoctlGetTermios(int(slave.Fd()), getTermios)
	if err == nil {
		settings.Iflag &^= unix.ICRNL | unix.IXON
		settings.Lflag &^= unix.ECHO | unix.ICANON | unix.ISIG | unix.IEXTEN
		err = unix.IoctlSetTermios(int(slave.Fd()), setTermios, settings)
	}
	return os.NewSyscallError("set up the terminal", err)
}
