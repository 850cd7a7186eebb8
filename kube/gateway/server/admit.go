package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/ports"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// maxHandshakes is the most connections to the link port whose node is not known yet, and handshakeTimeout how long one may stay so.
	maxHandshakes, handshakeTimeout = 512, 10 * time.Second
	// nodeLag is how long a Hello waits for the cache to show what its agent has just written.
	nodeLag = 2 * time.Second
	// portTimeout is how long it waits for its kubelet port to be published.
	portTimeout = 20 * time.Second
)

// serveLink handles one connection to the link port, until its session or ctx ends.
func (s *Server) serveLink(ctx context.Context, socket *net.TCPConn) {
	defer socket.Close()
	conn := tls.Server(socket, s.key.ServerConfig())
	log := s.opts.Log.With("address", socket.RemoteAddr().String())
	hello, err := s.authenticate(ctx, conn)
	if err != nil {
		// Anyone can cause this line. An agent logs the reason itself.
		log.Debug("refused a link", "error", err)
		s.metrics.countLink(ctx, resultRefused)
		return
	}
	if hello.Probe {
		return
	}
	log = log.With("node", hello.Node)

	port, err := s.kubeletPortFor(ctx, hello)
	if err = errors.Join(err, answer(conn, gateway.Welcome{KubeletPort: port}, err)); err != nil {
		log.Warn("cannot complete a link", "error", err)
		s.metrics.countLink(ctx, resultFailed)
		return
	}
	l := &link{session: tunnel.Server(conn, s.budget), key: gateway.PeerKey(conn.ConnectionState()), hello: hello, kubeletPort: port}
	defer l.session.Close()
	defer context.AfterFunc(ctx, l.cut)()
	if err := s.links.attach(l, func() error { return s.authorize(hello.Node, l.key) }); err != nil {
		s.metrics.countLink(ctx, resultRefused)
		return
	}
	s.metrics.countLink(ctx, resultOK)
	log.Info("a node has linked", "kubeletPort", port)
	err = tunnel.Serve(l.session, func(ctx context.Context, request gateway.Request, call tunnel.Call) {
		s.carryFromNode(ctx, hello.Node, request, call)
	})
	if ctx.Err() == nil {
		log.Info("a node's link has ended", "error", err)
	}
}

// authenticate returns the Hello of a peer that holds its Node's key, or a Probe. It has answered all but the former.
func (s *Server) authenticate(ctx context.Context, conn *tls.Conn) (gateway.Hello, error) {
	ctx, drop := context.WithTimeout(ctx, handshakeTimeout)
	defer drop()
	defer s.handshakes.Begin(conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr(), drop).End()
	defer context.AfterFunc(ctx, func() { tunnel.Abort(conn.NetConn()) })()

	hello, err := tunnel.Receive[gateway.Hello](conn)
	if err != nil {
		return hello, err
	}
	if hello.Probe {
		return hello, answer(conn, gateway.Welcome{KubeletPort: s.kubelets.portOf(hello.Node), Linked: s.links.get(hello.Node).isUp()}, nil)
	}
	key := gateway.PeerKey(conn.ConnectionState())
	lagging, cancel := context.WithTimeout(ctx, nodeLag)
	defer cancel()
	if !s.nodesChanged.await(lagging, func() bool {
		err = s.authorize(hello.Node, key)
		return err == nil
	}) {
		_ = answer(conn, gateway.Welcome{}, err) // the refusal is the error that counts
	}
	return hello, err
}

// authorize says why the holder of the key may not speak for the node.
func (s *Server) authorize(name string, key gateway.Fingerprint) error {
	switch n, found := s.nodes.Get("", name); {
	case !found:
		return fmt.Errorf("there is no Node %.253q", name)
	case !n.member:
		return fmt.Errorf("the Node %s lacks the label %s=true", name, gateway.NodeLabel)
	case n.key != key:
		return fmt.Errorf("this agent's key is not the one in the annotation %s of the Node %s", gateway.KeyAnnotation, name)
	case name == s.opts.Pod.Node:
		return fmt.Errorf("the gateway runs on the Node %s, which therefore cannot depend on it; delete the pod %s/%s, so that it moves",
			name, s.opts.Pod.Namespace, s.opts.Pod.Name)
	}
	return nil
}

// kubeletPortFor returns the node's port once the Service has it. It is zero if the
// node wants none, or if none is free: its pods' Services can do without.
func (s *Server) kubeletPortFor(ctx context.Context, hello gateway.Hello) (int32, error) {
	if !hello.KubeletAPI {
		s.kubelets.release(hello.Node)
		return 0, nil
	}
	ctx, cancel := context.WithTimeout(ctx, portTimeout)
	defer cancel()
	port, err := s.kubelets.assign(ctx, hello.Node)
	if errors.Is(err, ports.ErrExhausted) {
		s.opts.Log.Warn("a node gets no kubelet port", "node", hello.Node, "error", err)
		s.opts.Events.Service(s.publisher.service.Load(), v1.EventTypeWarning, "KubeletPortsExhausted",
			fmt.Sprintf("The Node %s gets no port for its kubelet API, as %v. Widen VKUBELET_GATEWAY_KUBELET_PORTS.", hello.Node, err))
		return 0, nil
	}
	if err == nil {
		err = s.publisher.await(ctx, port, hello.Node)
	}
	if err != nil {
		return 0, fmt.Errorf("the gateway cannot give the node a port: %w", err)
	}
	return port, nil
}

func answer(conn net.Conn, welcome gateway.Welcome, refusal error) error {
	// Setting a deadline fails only on a closed connection, and then so does the write.
	_ = conn.SetWriteDeadline(time.Now().Add(handshakeTimeout))
	defer func() { _ = conn.SetWriteDeadline(time.Time{}) }()
	return tunnel.SendAnswer(conn, welcome, refusal)
}
