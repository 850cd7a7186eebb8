package server

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/vkubelet/vkubelet/kube"
)

const (
	// keepAlivePeriod finds a client that has vanished within ten times as long.
	keepAlivePeriod = 15 * time.Second
	// acceptPause follows a failure to accept, as for want of file descriptors.
	acceptPause = time.Second
)

// listener is one port on several addresses.
type listener struct {
	sockets []net.Listener
	cancel  context.CancelFunc
}

// listen calls handle in a goroutine of its own for each connection. Closing the result ends handle's context.
func listen(ips []netip.Addr, port int32, log *slog.Logger, handle func(context.Context, *net.TCPConn)) (io.Closer, error) {
	ctx, cancel := context.WithCancel(context.Background())
	l := &listener{cancel: cancel}
	config := net.ListenConfig{KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: keepAlivePeriod, Interval: keepAlivePeriod}}
	config.SetMultipathTCP(false)
	for _, ip := range ips {
		socket, err := config.Listen(ctx, "tcp", netip.AddrPortFrom(ip, uint16(port)).String())
		if err != nil {
			return nil, errors.Join(err, l.Close())
		}
		l.sockets = append(l.sockets, socket)
		go func() {
			for ctx.Err() == nil {
				if conn, err := socket.Accept(); err == nil {
					go handle(ctx, conn.(*net.TCPConn))
				} else if ctx.Err() == nil {
					log.Warn("cannot accept a connection", "error", err)
					kube.Sleep(ctx, acceptPause)
				}
			}
		}()
	}
	return l, nil
}

// Close frees the port, and does not wait for the handlers.
func (l *listener) Close() (err error) {
	l.cancel()
	for _, socket := range l.sockets {
		err = errors.Join(err, socket.Close())
	}
	return err
}
