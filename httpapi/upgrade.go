package httpapi

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"k8s.io/streaming/pkg/httpstream"
)

const (
	// The first two are the kubelet's defaults.
	streamIdleTimeout     = 4 * time.Hour
	streamCreationTimeout = 30 * time.Second
	// lingerTimeout is how long a client has to read the end of a finished stream.
	lingerTimeout = time.Minute
	// readAhead is in chunks. It lets a client's departure be seen behind some input
	// that nothing reads.
	readAhead = 64
	chunkSize = 16 << 10
)

// upgraded runs a SPDY or WebSocket handler, with a request whose context ends
// when the connection does.
func (k *kubelet) upgraded(w http.ResponseWriter, r *http.Request, serve func(*hijacker, *http.Request)) error {
	if !httpstream.IsUpgradeRequest(r) {
		return refusef(http.StatusBadRequest, "Upgrade request required: use SPDY or WebSocket")
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	h := &hijacker{ResponseWriter: w, cancel: cancel, stopped: k.stopped}
	serve(h, r.WithContext(ctx))
	if h.conn != nil {
		h.conn.finish()
	}
	return nil
}

// hijacker hands the streaming library an upgradedConn. It has no Unwrap method,
// because the library would use that to get past it.
type hijacker struct {
	http.ResponseWriter
	cancel  context.CancelFunc
	stopped context.Context
	conn    *upgradedConn
}

func (h *hijacker) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(h.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, fmt.Errorf("upgrading the connection: %w", err)
	}
	c := &upgradedConn{
		halfCloser: conn.(halfCloser), cancel: h.cancel,
		incoming: make(chan []byte, readAhead), finished: make(chan struct{}), gone: make(chan struct{}),
	}
	h.conn = c
	release := context.AfterFunc(h.stopped, c.abort)
	go func() {
		defer release()
		c.receive(buffered.Reader)
	}()
	return c, bufio.NewReadWriter(bufio.NewReader(c), bufio.NewWriter(c)), nil
}

// halfCloser is a TLS connection, or one to the local socket.
type halfCloser interface {
	net.Conn
	CloseWrite() error
}

// upgradedConn is read until the client closes it, whatever the library does. That
// is how a client's departure is seen. It also saves the end of the output: a socket
// that is closed while input (a ping will do) still arrives is reset, and what it
// had yet to deliver is lost.
type upgradedConn struct {
	halfCloser
	cancel   context.CancelFunc
	incoming chan []byte
	unread   []byte
	// finished is closed when the handler is done, and gone when the client is.
	finished, gone chan struct{}

	closeOnce sync.Once
	linger    *time.Timer
}

func (c *upgradedConn) receive(from io.Reader) {
	defer close(c.gone)
	defer close(c.incoming)
	defer c.abort()
	defer c.cancel()
	chunk := make([]byte, chunkSize)
	for {
		n, err := from.Read(chunk)
		if n > 0 {
			select {
			case c.incoming <- bytes.Clone(chunk[:n]):
			case <-c.finished:
			}
		}
		if err != nil {
			return
		}
	}
}

func (c *upgradedConn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		select {
		case c.unread = <-c.incoming:
		case <-c.finished:
		}
		if len(c.unread) == 0 {
			return 0, io.EOF
		}
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

// Close ends our direction, and leaves the client lingerTimeout to end the other.
func (c *upgradedConn) Close() error {
	c.closeOnce.Do(func() {
		c.cancel()
		c.linger = time.AfterFunc(lingerTimeout, c.abort)
		_ = c.CloseWrite() // fails only if the client is gone or stalled
	})
	return nil
}

func (c *upgradedConn) abort() {
	var conn net.Conn = c.halfCloser
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn() // closing TLS writes to the client, which may be stalled
	}
	_ = conn.Close()
}

func (c *upgradedConn) finish() {
	_ = c.Close()
	close(c.finished)
	<-c.gone
	c.linger.Stop()
}
