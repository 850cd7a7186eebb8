package harness

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

// Proxy stands between one agent and a server, so that a test can part them.
type Proxy struct {
	Address string
	// Refused counts the connections turned away while cut.
	Refused atomic.Int32

	mu     sync.Mutex
	up     context.Context
	hangUp context.CancelFunc
}

// NewProxy forwards a loopback port to target, a host and port, until the test ends.
func NewProxy(t *testing.T, target string) *Proxy {
	t.Helper()
	listener := Listen(t)
	p := &Proxy{Address: listener.Addr().String()}
	p.Restore()
	t.Cleanup(p.Cut)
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

// Cut drops every connection, and each new one until restore.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hangUp()
}

func (p *Proxy) Restore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.up == nil || p.up.Err() != nil {
		p.up, p.hangUp = context.WithCancel(context.Background())
	}
}

func (p *Proxy) forward(client net.Conn, target string) {
	defer client.Close()
	p.mu.Lock()
	ctx, done := context.WithCancel(p.up)
	p.mu.Unlock()
	defer done()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		p.Refused.Add(1)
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

// Listen opens a loopback port for the length of the test.
func Listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func PortOf(listener net.Listener) int32 { return int32(listener.Addr().(*net.TCPAddr).Port) }
