//go:build linux

package namespace

import (
	"context"
	"fmt"
	"io"
	"net"
)

// Dial connects to a port on the pod's loopback, over IPv4 or else IPv6. It returns a *net.TCPConn.
func (s Set) Dial(ctx context.Context, port int32) (io.ReadWriteCloser, error) {
	var conn net.Conn
	err := inside(s.Network(), func() error {
		// Given one literal address, a Dialer opens its socket on the calling thread.
		var dialer net.Dialer
		var err4, err6 error
		if conn, err4 = dialer.DialContext(ctx, "tcp4", fmt.Sprintf("127.0.0.1:%d", port)); err4 == nil {
			return nil
		}
		if conn, err6 = dialer.DialContext(ctx, "tcp6", fmt.Sprintf("[::1]:%d", port)); err6 == nil {
			return nil
		}
		return fmt.Errorf("%w; %w", err4, err6)
	})
	if err != nil {
		if conn != nil {
			conn.Close()
		}
		return nil, fmt.Errorf("connect to port %d inside the pod: %w", port, err)
	}
	return conn, nil
}
