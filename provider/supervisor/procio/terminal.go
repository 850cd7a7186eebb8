package procio

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/unixsocket"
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

// TerminalTimeout bounds the wait for a terminal that a runtime is known to be sending.
const TerminalTimeout = 10 * time.Second

// queuedTimeout is the time to accept the connection that a quick command left in the queue.
const queuedTimeout = 250 * time.Millisecond

// ConsoleSocket is where an OCI runtime sends the master of a container's terminal.
type ConsoleSocket struct {
	listener *net.UnixListener
	path     string
}

// ListenForTerminal creates a ConsoleSocket called name in dir.
func ListenForTerminal(dir, name string) (*ConsoleSocket, error) {
	listener, err := unixsocket.Listen(dir, name)
	if err != nil {
		return nil, err
	}
	return &ConsoleSocket{listener: listener, path: filepath.Join(dir, name)}, nil
}

// Close closes and deletes the socket.
func (s *ConsoleSocket) Close() {
	_ = s.listener.Close()
	_ = os.Remove(s.path)
}

// Receive waits for the terminal until ctx ends, and returns both of its ends.
func (s *ConsoleSocket) Receive(ctx context.Context) (master, slave *os.File, err error) {
	stop := context.AfterFunc(ctx, func() { _ = s.listener.SetDeadline(time.Now().Add(queuedTimeout)) })
	defer stop()
	conn, err := s.listener.AcceptUnix()
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(TerminalTimeout))
	fd, err := ReceiveDescriptor(conn)
	if err != nil {
		return nil, nil, err
	}
	return adoptTerminal(fd)
}

// adoptTerminal takes over a terminal's master, and returns both ends.
func adoptTerminal(fd int) (master, slave *os.File, err error) {
	if slave, err = openSlave(fd); err != nil {
		return nil, nil, errors.Join(err, unix.Close(fd))
	}
	if master, err = Pollable(fd, "terminal"); err != nil {
		Close(slave)
		return nil, nil, err
	}
	return master, slave, nil
}

// ReceiveDescriptor reads one message, and returns the descriptor that came with it.
func ReceiveDescriptor(conn *net.UnixConn) (int, error) {
	// There is room for one descriptor.
	control := make([]byte, unix.CmsgLen(4))
	_, size, _, _, err := conn.ReadMsgUnix(make([]byte, unix.PathMax), control)
	if err != nil {
		return 0, err
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) == 0 {
		return 0, errors.New("the runtime sent no descriptor")
	}
	return fds[0], nil
}
