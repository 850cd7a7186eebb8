package e2e

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// proxy stands between one agent and the API server, so that a test can part them.
type proxy struct {
	address string
	// refused counts the connections turned away while cut.
	refused atomic.Int32

	mu     sync.Mutex
	up     context.Context
	hangUp context.CancelFunc
}

func newProxy(t *testing.T, target string) *proxy {
	t.Helper()
	listener := listen(t)
	p := &proxy{address: listener.Addr().String()}
	p.restore()
	t.Cleanup(p.cut)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go p.forward(conn, target)
		}
	}()
	return p
}

// cut drops every connection, and each new one until restore.
func (p *proxy) cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hangUp()
}

func (p *proxy) restore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.up == nil || p.up.Err() != nil {
		p.up, p.hangUp = context.WithCancel(context.Background())
	}
}

func (p *proxy) forward(client net.Conn, target string) {
	defer client.Close()
	p.mu.Lock()
	ctx, done := context.WithCancel(p.up)
	p.mu.Unlock()
	defer done()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		p.refused.Add(1)
		return
	}
	defer server.Close()
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		done()
	}
	go pipe(server, client)
	go pipe(client, server)
	<-ctx.Done()
}

// listen opens a loopback port for the length of the test.
func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func portOf(listener net.Listener) int32 { return int32(listener.Addr().(*net.TCPAddr).Port) }
