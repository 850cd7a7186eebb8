package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// linkWait is how long a connection waits for a missing link.
	linkWait = 5 * time.Second
	// openTimeout is how long it may take in all to reach its target.
	openTimeout = 30 * time.Second
	// socketBuffer is for each direction, and Linux doubles it. Left alone, a stalled socket would grow to megabytes of the pod's memory.
	socketBuffer = 128 << 10
)

var errUnlinked = errors.New("the node has no link")

// Listen implements services.Nodes.
func (s *Server) Listen(port int32, node string, request gateway.Request) (io.Closer, error) {
	return listen(s.opts.Pod.IPs, port, s.opts.Log, func(ctx context.Context, conn *net.TCPConn) { s.carryToNode(ctx, conn, node, request) })
}

// carryToNode joins a connection to the node's kubelet API or to one of its pods, or resets it.
func (s *Server) carryToNode(ctx context.Context, conn *net.TCPConn, node string, request gateway.Request) {
	release, err := s.limiter.acquire(node, request)
	if err != nil {
		s.countConnection(ctx, node, request, err)
		tunnel.Abort(conn)
		return
	}
	defer release()
	limitBuffers(conn)
	stream, l, err := s.openStream(ctx, node, request)
	s.countConnection(ctx, node, request, err)
	if err != nil {
		tunnel.Abort(conn)
		return
	}
	s.splice(ctx, l.session.Context(), request.Target, conn, stream)
}

// openStream tries again on the next link if one ends under it. The client has lost nothing by then.
func (s *Server) openStream(ctx context.Context, node string, request gateway.Request) (*tunnel.Stream, *link, error) {
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	for l := (*link)(nil); ; {
		waiting, stop := context.WithTimeout(ctx, linkWait)
		l = s.links.await(waiting, node, l)
		stop()
		if l == nil {
			return nil, nil, errUnlinked
		}
		stream, err := tunnel.Open(ctx, l.session, request)
		if _, refused := errors.AsType[*tunnel.Refusal](err); err == nil || refused || ctx.Err() != nil {
			return stream, l, err
		}
	}
}

// carryFromNode joins a stream that the node has opened to an exported Service, or refuses it. ctx ends with the link.
func (s *Server) carryFromNode(ctx context.Context, node string, request gateway.Request, call tunnel.Call) {
	if request.Target != gateway.ServicePort {
		call.Refuse(fmt.Errorf("the gateway takes no streams to the target %q", request.Target))
		return
	}
	release, err := s.limiter.acquire(node, request)
	if err != nil {
		s.countConnection(ctx, node, request, err)
		call.Refuse(err)
		return
	}
	defer release()
	dialling, cancel := context.WithTimeout(ctx, openTimeout)
	conn, allowed, done, err := s.services.DialExport(dialling, node, request)
	cancel()
	s.countConnection(ctx, node, request, err)
	if err != nil {
		call.Refuse(err)
		return
	}
	defer done()
	limitBuffers(conn)
	s.splice(allowed, ctx, request.Target, conn, call.Accept())
}

// splice aborts both ends when either context does. A copy that waits for a stalled socket would not notice the link's end.
func (s *Server) splice(allowed, linked context.Context, target gateway.Target, conn net.Conn, stream *tunnel.Stream) {
	ctx, cancel := context.WithCancel(allowed)
	defer cancel()
	defer context.AfterFunc(linked, cancel)()
	tunnel.Splice(ctx, conn, s.metrics.measure(target, stream))
}

func (s *Server) countConnection(ctx context.Context, node string, request gateway.Request, err error) {
	s.metrics.countConnection(ctx, request.Target, resultOf(err))
	if err != nil {
		s.opts.Log.Debug("cannot carry a connection", "node", node, "target", string(request.Target), "uid", string(request.Pod), "error", err)
	}
}

func limitBuffers(conn net.Conn) {
	if socket, ok := conn.(*net.TCPConn); ok {
		// These fail only on a socket that is closed.
		_, _ = socket.SetReadBuffer(socketBuffer), socket.SetWriteBuffer(socketBuffer)
	}
}
