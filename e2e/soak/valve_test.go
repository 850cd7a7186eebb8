package soak

import (
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

// valve forwards a loopback port, and can hold back what passes while the connections stay open.
type valve struct {
	address string
	shut    sync.RWMutex
}

func newValve(t *testing.T, target string) *valve {
	t.Helper()
	listener := harness.Listen(t)
	v := &valve{address: listener.Addr().String()}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go v.forward(client, target)
		}
	}()
	return v
}

func (v *valve) stall(d time.Duration) {
	v.shut.Lock()
	defer v.shut.Unlock()
	time.Sleep(d)
}

func (v *valve) forward(client net.Conn, target string) {
	defer client.Close()
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	go func() {
		defer server.Close()
		_, _ = io.Copy(gated{server, v}, client)
	}()
	_, _ = io.Copy(gated{client, v}, server)
}

type gated struct {
	to    io.Writer
	valve *valve
}

func (g gated) Write(p []byte) (int, error) {
	g.valve.shut.RLock()
	to := g.to
	g.valve.shut.RUnlock()
	return to.Write(p)
}
