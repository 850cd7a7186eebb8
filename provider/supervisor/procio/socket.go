package procio

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// maxSocketPath is the longest address that both Linux and macOS take.
const maxSocketPath = 103

// withSocketPath calls use with a name for a socket in dir that is short enough.
func withSocketPath[T any](dir, name string, use func(path string) (T, error)) (T, error) {
	if path := filepath.Join(dir, name); len(path) <= maxSocketPath {
		return use(path)
	}
	alias, release, err := shortAlias(dir)
	if err != nil {
		var none T
		return none, err
	}
	defer release()
	return use(filepath.Join(alias, name))
}

// Listen replaces the Unix socket called name in dir, whose path may be of any length.
func Listen(dir, name string) (*net.UnixListener, error) {
	_ = os.Remove(filepath.Join(dir, name))
	listener, err := withSocketPath(dir, name, func(path string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	})
	if err != nil {
		return nil, err
	}
	// By the time it closes, the name may be another's.
	listener.SetUnlinkOnClose(false)
	return listener, nil
}

// Dial connects to the Unix socket called name in dir, whose path may be of any length.
func Dial(ctx context.Context, dir, name string) (net.Conn, error) {
	return withSocketPath(dir, name, func(path string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	})
}

// SocketPair returns two connected sockets. It holds ForkLock because macOS has no SOCK_CLOEXEC.
func SocketPair() (a, b *os.File, err error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	unix.CloseOnExec(ends[0])
	unix.CloseOnExec(ends[1])
	return os.NewFile(uintptr(ends[0]), "socket"), os.NewFile(uintptr(ends[1]), "socket"), nil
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
	listener, err := Listen(dir, name)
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
	// There is room for one descriptor.
	control := make([]byte, unix.CmsgLen(4))
	_, size, _, _, err := conn.ReadMsgUnix(make([]byte, unix.PathMax), control)
	if err != nil {
		return nil, nil, err
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) == 0 {
		return nil, nil, errors.New("the runtime sent no descriptor")
	}
	if slave, err = openSlave(fds[0]); err != nil {
		return nil, nil, errors.Join(err, unix.Close(fds[0]))
	}
	if master, err = Pollable(fds[0], "terminal"); err != nil {
		Close(slave)
		return nil, nil, err
	}
	return master, slave, nil
}
