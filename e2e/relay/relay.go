// Package relay forwards TCP connections, and can cut or stall them.
package relay

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Relay stands between a server and its clients.
type Relay struct {
	Address string
	// Refused counts the connections that did not reach the server.
	Refused atomic.Int32

	mu     sync.Mutex
	up     context.Context
	hangUp context.CancelFunc

	stalled sync.RWMutex
}

// Start connects each caller to target, a host and port, until the listener is closed.
func Start(listener net.Listener, target string) *Relay {
	r := &Relay{Address: listener.Addr().String()}
	r.Restore()
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go r.forward(client, target)
		}
	}()
	return r
}

// Cut drops every connection, and each new one until Restore.
func (r *Relay) Cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hangUp()
}

// Restore ends a Cut, if there is one.
func (r *Relay) Restore() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.up == nil || r.up.Err() != nil {
		r.up, r.hangUp = context.WithCancel(context.Background())
	}
}

// Stall holds back what passes, with the connections open, and returns when that ends.
func (r *Relay) Stall(length time.Duration) {
	r.stalled.Lock()
	defer r.stalled.Unlock()
	time.Sleep(length)
}

func (r *Relay) forward(client net.Conn, target string) {
	defer client.Close()
	r.mu.Lock()
	up := r.up
	r.mu.Unlock()
	server, err := new(net.Dialer).DialContext(up, "tcp", target)
	if err != nil {
		r.Refused.Add(1)
		return
	}
	// A cut closes the client's side first, so a stalled request may still arrive, late.
	defer context.AfterFunc(up, func() { _ = client.Close() })()
	go func() {
		defer server.Close()
		_, _ = io.Copy(gated{server, &r.stalled}, client)
	}()
	_, _ = io.Copy(gated{client, &r.stalled}, server)
}

// gated is a writer that waits out a stall.
type gated struct {
	to      io.Writer
	stalled *sync.RWMutex
}

func (g gated) Write(p []byte) (int, error) {
	g.stalled.RLock()
	to := g.to
	g.stalled.RUnlock()
	return to.Write(p)
}
