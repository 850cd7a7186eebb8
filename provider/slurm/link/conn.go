package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// MaxConnections bounds a pod's connections to Services, and also those from Services.
	// The other calls keep room of their own.
	MaxConnections = 512
	// A window is the most that one end of a connection sends beyond what the other has read. In a job that
	// takes the pod's memory, and SSH's own is fixed at 2 MiB. So a link's connections share linkWindow.
	linkWindow           = 2 << 20
	minWindow, maxWindow = 16 << 10, 256 << 10
)

var (
	errAborted = errors.New("the connection was aborted, or the link that carried it has ended")
	// ErrTooManyConnections refuses one beyond MaxConnections.
	ErrTooManyConnections = fmt.Errorf("a pod has at most %d connections to Services at once, and as many from them", MaxConnections)
)

// Conn is a TCP connection that a call carries. It can be half closed, and aborted.
type Conn struct {
	stream     *stream
	session    *session
	closeWrite func() error

	reading        sync.Mutex
	read, reported int64

	writing sync.Mutex
	written int64
}

func (s *session) newConn(call *stream) *Conn {
	s.conns.Add(1)
	context.AfterFunc(call.life, func() { s.conns.Add(-1) })
	return &Conn{stream: call, session: s, closeWrite: sync.OnceValue(call.CloseWrite)}
}

func (s *session) window() int64 {
	return min(max(linkWindow/max(s.conns.Load(), 1), minWindow), maxWindow)
}

// Read returns io.EOF only after all that the other end meant to send.
func (c *Conn) Read(p []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	n, err := c.stream.Read(p)
	if c.read += int64(n); c.read-c.reported >= minWindow/2 {
		c.reported = c.read
		_ = notify(c.stream, noticeRead, c.read) // It fails only if nothing more will come.
	}
	if err != nil && !isClosed(c.stream.ended) {
		err = errAborted
	}
	return n, err
}

func (c *Conn) Write(p []byte) (total int, _ error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	for total < len(p) {
		room := c.session.window() - (c.written - c.stream.peerRead.Load())
		if room <= 0 {
			select {
			case <-c.stream.peerProgress:
				continue
			case <-c.stream.life.Done():
				return total, io.ErrClosedPipe
			}
		}
		n, err := c.stream.Write(p[total:][:min(int64(len(p)-total), room)])
		total += n
		c.written += int64(n)
		if err != nil {
			return total, err
		}
	}
	return total, nil
}

// CloseWrite ends this direction only.
func (c *Conn) CloseWrite() error { return c.closeWrite() }

// Close is like a socket's: the other end reads all that was written. It does not wait for a link that is stuck.
func (c *Conn) Close() error {
	go func() {
		_ = c.closeWrite() // It fails only if the call has ended.
		_ = c.stream.Close()
	}()
	return nil
}

// Abort makes the other end's reads fail, so that it cannot take a part for the whole.
func (c *Conn) Abort() {
	c.stream.aborted.Store(true)
	_ = c.stream.Close()
}

// Splice is tunnel.Splice, and also ends a connection that is stalled when the other end aborts it or the link ends.
func (c *Conn) Splice(other io.ReadWriteCloser) {
	socket, isSocket := other.(*net.TCPConn)
	if isSocket {
		other = windowedSocket{socket, c.session}
	}
	ctx, cancel := context.WithCancel(c.session.life)
	defer cancel()
	defer context.AfterFunc(c.stream.life, func() {
		if !isClosed(c.stream.ended) {
			cancel()
		} else if isSocket {
			// What has come is still delivered, but nobody waits for an answer.
			_ = socket.CloseRead()
		}
	})()
	tunnel.Splice(ctx, c, other)
}

// windowedSocket gives no more at once than a window, as the copy holds that for as long as it is stalled.
type windowedSocket struct {
	*net.TCPConn
	session *session
}

func (s windowedSocket) Read(p []byte) (int, error) {
	return s.TCPConn.Read(p[:min(int64(len(p)), s.session.window())])
}

func (s windowedSocket) Abort() { tunnel.Abort(s.TCPConn) }

// carry answers a call with a connection that has been made for it.
func (s *session) carry(call *stream, conn io.ReadWriteCloser) error {
	if _, err := call.channel.SendRequest(noticeConnected, false, nil); err != nil {
		tunnel.Abort(conn)
		return err
	}
	s.newConn(call).Splice(conn)
	return nil
}
