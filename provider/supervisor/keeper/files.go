package keeper

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
)

// sealDescriptors marks every descriptor above 2 close-on-exec, so that no child
// gets those that this process inherited.
func sealDescriptors() error {
	dir, err := os.Open(descriptorDir)
	if err != nil {
		return fmt.Errorf("list open descriptors: %w", err)
	}
	defer closeFiles(dir)
	names, err := dir.Readdirnames(0)
	if err != nil {
		return fmt.Errorf("list open descriptors: %w", err)
	}
	for _, name := range names {
		if fd, err := strconv.Atoi(name); err == nil && fd > 2 {
			unix.CloseOnExec(fd)
		}
	}
	return nil
}

// closeFiles is for files that hold no unwritten data. Any may be nil or closed.
func closeFiles(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// pollable takes over fd as a file whose reads and writes hold no thread.
func pollable(fd int, name string) (*os.File, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}

// openFIFO never waits for the other end. The file is pollable unless forTask.
func openFIFO(path string, access int, forTask bool) (*os.File, error) {
	fd, err := unix.Open(path, access|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	if err := unix.SetNonblock(fd, !forTask); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), path), nil
}

func makeFIFO(path string, mode fs.FileMode) error {
	_ = os.Remove(path)
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return &fs.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	return os.Chmod(path, mode)
}

// openTerminal returns a pty's pollable master and its other end.
func openTerminal() (master, slave *os.File, err error) {
	blocking, slave, err := pty.Open()
	if err != nil {
		return nil, nil, fmt.Errorf("open a terminal: %w", err)
	}
	defer closeFiles(blocking)
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		master, err = pollable(fd, blocking.Name())
	}
	if err != nil {
		closeFiles(slave)
		return nil, nil, fmt.Errorf("open a terminal: %w", err)
	}
	return master, slave, nil
}

// resize does what pty.Setsize does, but leaves master pollable.
func resize(master *os.File, size provider.TerminalSize) {
	if raw, err := master.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Height, Col: size.Width})
		})
	}
}

// makeInputRaw leaves output alone: runc counts on this terminal to add carriage returns.
func makeInputRaw(slave *os.File) error {
	settings, err := unix.IoctlGetTermios(int(slave.Fd()), getTermios)
	if err == nil {
		settings.Iflag &^= unix.ICRNL | unix.IXON
		settings.Lflag &^= unix.ECHO | unix.ICANON | unix.ISIG | unix.IEXTEN
		err = unix.IoctlSetTermios(int(slave.Fd()), setTermios, settings)
	}
	return os.NewSyscallError("set up the terminal", err)
}

// giveTo lets user reopen a pipe or terminal by name, as /dev/stdout for one.
// The descriptor works without that, so a refusal is no error.
func giveTo(user *User, file *os.File) {
	if user != nil {
		_ = file.Chown(int(user.UID), -1)
	}
}
