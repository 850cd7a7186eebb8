package harness

import (
	"net"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/relay"
)

// Proxy stands between one agent and a server, so that a test can part them.
type Proxy = relay.Relay

// NewProxy forwards a loopback port to target, a host and port, until the test ends.
func NewProxy(t *testing.T, target string) *Proxy {
	t.Helper()
	p := relay.Start(Listen(t), target)
	t.Cleanup(p.Cut)
	return p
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
