//go:build linux

package job

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"
	"syscall"
	"time"
)

// channelFD is the pod process's end of its channel.
const channelFD = 3

const maxMessageSize = 8 << 10

// notice is news from the batch step.
type notice int

const (
	noticeNetworkReady notice = iota + 1
	noticeTerminate
	noticeReread
)

// message has one of its fields set. Both ends are the same build, so it may change freely.
type message struct {
	Notice notice `json:",omitempty"`
	// Dial asks the batch step for a connection. It comes with a channel for the answer, which is
	// a Failure, or else empty and comes with the socket.
	Dial string `json:",omitempty"`
	// Failure is otherwise the last word of the pod process.
	Failure *failure `json:",omitempty"`
}

// channel carries messages and descriptors between the job's two processes.
type channel struct {
	conn *net.UnixConn
}

// newChannel returns one end, and the other as a file to hand over.
func newChannel() (*channel, *os.File, error) {
	near, far, err := socketPair()
	if err != nil {
		return nil, nil, err
	}
	c, err := openChannel(near)
	if err != nil {
		far.Close()
		return nil, nil, err
	}
	return c, far, nil
}

// openChannel closes the file, so that no child inherits it.
func openChannel(file *os.File) (*channel, error) {
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		conn.Close()
		return nil, errors.New("the descriptor is no channel")
	}
	return &channel{unixConn}, nil
}

func (c *channel) close() { c.conn.Close() }

// send takes a nil attachment for none.
func (c *channel) send(m message, attachment syscall.Conn) error {
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	if attachment == nil {
		_, err = c.conn.Write(data)
		return err
	}
	raw, err := attachment.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { _, _, err = c.conn.WriteMsgUnix(data, syscall.UnixRights(int(fd)), nil) })
	return errors.Join(controlErr, err)
}

// receive fails once the other end is closed.
func (c *channel) receive() (m message, attachment *os.File, err error) {
	data, control := make([]byte, maxMessageSize), make([]byte, syscall.CmsgSpace(4))
	size, controlSize, _, _, err := c.conn.ReadMsgUnix(data, control)
	if err != nil {
		return m, nil, err
	}
	if headers, _ := syscall.ParseSocketControlMessage(control[:controlSize]); len(headers) > 0 {
		if fds, _ := syscall.ParseUnixRights(&headers[0]); len(fds) > 0 {
			attachment = os.NewFile(uintptr(fds[0]), "attachment")
		}
	}
	err = json.Unmarshal(data[:size], &m)
	return m, attachment, err
}

// notify gives up on a pod process that has exited or reads nothing.
func (c *channel) notify(n notice) {
	_ = c.conn.SetWriteDeadline(time.Now().Add(time.Second))
	_ = c.send(message{Notice: n}, nil)
}

// serve is the batch step's end. It returns once the pod process is gone, with the failure that it named, if any.
func (c *channel) serve(ctx context.Context) error {
	for {
		m, attachment, err := c.receive()
		switch {
		case errors.Is(err, syscall.ECONNRESET):
			// The pod process left notices unread. What it sent is still to be read.
		case err != nil:
			return nil //nolint:nilerr // the channel has no other way to end
		case m.Failure != nil:
			return m.Failure
		case attachment != nil:
			go answerDial(ctx, m.Dial, attachment)
		}
	}
}

func answerDial(ctx context.Context, address string, answerEnd *os.File) {
	answer, err := openChannel(answerEnd)
	if err != nil {
		return
	}
	defer answer.close()
	// The sends fail if the pod process has stopped waiting.
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		_ = answer.send(message{Failure: asFailure(err)}, nil)
		return
	}
	defer conn.Close()
	_ = answer.send(message{}, conn.(*net.TCPConn))
}

// dial has the batch step make a TCP connection from the host's network, which does not depend on the pod's.
func (c *channel) dial(ctx context.Context, _, address string) (net.Conn, error) {
	answer, answerEnd, err := newChannel()
	if err != nil {
		return nil, err
	}
	defer answer.close()
	defer context.AfterFunc(ctx, answer.close)()
	err = c.send(message{Dial: address}, answerEnd)
	answerEnd.Close()
	if err != nil {
		return nil, err
	}
	m, socket, err := answer.receive()
	switch {
	case err != nil:
		return nil, err
	case m.Failure != nil:
		return nil, m.Failure
	}
	defer socket.Close()
	return net.FileConn(socket)
}
