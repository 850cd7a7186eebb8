package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// The most connections that the gateway can have open to one Node. They are counted
	// apart, so that a busy pod leaves room for kubectl.
	maxKubeletStreams, maxPodStreams = 2000, 4000
	podDialTimeout                   = 10 * time.Second
)

// podDialer connects to a pod's port, for as long as ctx lasts.
type podDialer func(ctx context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error)

// podDialerOf returns nil for a provider that cannot.
func podDialerOf(p provider.Provider) podDialer {
	switch p := p.(type) {
	case provider.ServiceDialer:
		return p.DialPod
	case provider.Dialer:
		return p.Dial
	}
	return nil
}

// handle serves a stream that the gateway has opened. It returns an error only if it has not accepted the call.
func (l *link) handle(ctx context.Context, dialPod podDialer, request gateway.Request, call tunnel.Call) error {
	switch {
	case request.Target == gateway.KubeletAPI && l.group.opts.KubeletAPI:
		if !l.kubeletStreams.TryAcquire(1) {
			return fmt.Errorf("the kubelet API takes at most %d connections through the gateway", maxKubeletStreams)
		}
		defer l.kubeletStreams.Release(1)
		l.group.kubelet.serve(ctx, call.Accept())
		return nil
	case request.Target == gateway.PodPort && dialPod != nil:
		if !l.podStreams.TryAcquire(1) {
			return fmt.Errorf("a node's pods take at most %d connections through the gateway", maxPodStreams)
		}
		defer l.podStreams.Release(1)
		return l.servePod(ctx, dialPod, request, call)
	}
	return fmt.Errorf("this node serves no streams of the kind %q", request.Target)
}

func (l *link) servePod(ctx context.Context, dial podDialer, request gateway.Request, call tunnel.Call) error {
	pod, found := l.group.pod(request.Pod)
	switch {
	case !found || pod.Spec.NodeName != l.node.Name:
		return errNoSuchPod
	case pod.Status.Phase != v1.PodRunning:
		return errors.New("the pod is not running")
	case pod.Status.PodIP != "":
		return errors.New("the pod has an address of its own, at which Services reach it")
	case request.Port < 1 || request.Port > math.MaxUint16:
		return fmt.Errorf("%d is not a port", request.Port)
	}

	// The connection ends with ctx, which therefore can have no deadline.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timeout := time.AfterFunc(podDialTimeout, func() { cancel(errSilent) })
	conn, err := dial(ctx, pod.UID, request.Port)
	if !timeout.Stop() && err != nil {
		err = errSilent
	}
	if err != nil {
		return fmt.Errorf("cannot connect to port %d of the pod: %w", request.Port, err)
	}
	tunnel.Splice(ctx, call.Accept(), conn)
	return nil
}

var errNoSuchPod = errors.New("this node has no such pod")

// pod leaves out mirror pods, which a node can make with any labels in any namespace.
func (g *Group) pod(uid types.UID) (*v1.Pod, bool) {
	pod, found := g.opts.Pods.ClusterPod(uid)
	if !found {
		return nil, false
	}
	_, isMirror := pod.Annotations[v1.MirrorPodAnnotationKey]
	return pod, !isMirror
}

// listener hands streams to a server as its connections.
type listener struct {
	conns  chan net.Conn
	closed context.Context
	close  context.CancelFunc
}

func newListener() *listener {
	closed, cancel := context.WithCancel(context.Background())
	return &listener{conns: make(chan net.Conn), closed: closed, close: cancel}
}

// serve returns once the server has closed the stream, or ctx has ended.
func (l *listener) serve(ctx context.Context, stream *tunnel.Stream) {
	ctx, done := context.WithCancel(ctx)
	defer done()
	select {
	case l.conns <- &acceptedConn{stream, sync.OnceValue(func() error { defer done(); return stream.Close() })}:
		<-ctx.Done()
	case <-l.closed.Done():
	case <-ctx.Done():
	}
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed.Done():
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.close()
	return nil
}

func (l *listener) Addr() net.Addr { return gatewayAddress{} }

type acceptedConn struct {
	*tunnel.Stream
	close func() error
}

func (c *acceptedConn) Close() error       { return c.close() }
func (*acceptedConn) RemoteAddr() net.Addr { return gatewayAddress{} }

// gatewayAddress stands in logs for a client's address, which the gateway does not pass on.
type gatewayAddress struct{}

func (gatewayAddress) Network() string { return "gateway" }
func (gatewayAddress) String() string  { return "gateway" }
