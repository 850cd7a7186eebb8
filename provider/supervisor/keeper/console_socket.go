package keeper

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// terminalTimeout bounds the wait for a terminal that should be on its way.
const terminalTimeout = 10 * time.Second

// consoleSocket is where an OCI runtime sends the master of a container's terminal.
type consoleSocket struct {
	listener *net.UnixListener
	path     string
}

func listenForTerminal(dir, name string) (*consoleSocket, error) {
	listener, err := listenIn(dir, name)
	if err != nil {
		return nil, err
	}
	return &consoleSocket{listener: listener, path: filepath.Join(dir, name)}, nil
}

func (s *consoleSocket) close() {
	_ = s.listener.Close()
	_ = os.Remove(s.path)
}

// receive is for after the runtime has ended, when the terminal is already in the socket's queue.
func (s *consoleSocket) receive() (master, slave *os.File, err error) {
	conn, err := s.acceptQueued(terminalTimeout)
	if err != nil {
		return nil, nil, err
	}
	return readTerminal(conn)
}

func (s *consoleSocket) acceptQueued(patience time.Duration) (*net.UnixConn, error) {
	_ = s.listener.SetDeadline(time.Now().Add(patience))
	return s.listener.AcceptUnix()
}

// readTerminal closes conn.
func readTerminal(conn *net.UnixConn) (master, slave *os.File, err error) {
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(terminalTimeout))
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
	if master, err = pollable(fds[0], "terminal"); err != nil {
		closeFiles(slave)
		return nil, nil, err
	}
	return master, slave, nil
}
