// Package portforward connects to a pod's port through its cluster's API server, as kubectl port-forward does.
package portforward

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strconv"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"
)

// closeTimeout is how long an orderly close may take.
const closeTimeout = time.Second

var errLost = errors.New("the port-forward has been lost")

// NeedsSPDY reports whether an error says that the way to the API server carries no WebSocket.
func NeedsSPDY(err error) bool {
	return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
}

// Dial connects to a port on the pod's loopback address. target is the pod's portforward subresource.
// The connection lasts no longer than ctx. A refusal by the pod shows only in the first Read.
func Dial(ctx context.Context, config *rest.Config, target *url.URL, port int32) (*Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	c := &Conn{cancel: cancel, address: address(target.Host + target.Path)}
	// The wait for an answer without WebSocket, and that for a stream, take no context.
	dialled := make(chan error, 1)
	go func() { dialled <- c.dial(ctx, config, target, port) }()
	var err error
	select {
	case err = <-dialled:
	case <-ctx.Done():
	}
	if err = cmp.Or(context.Cause(ctx), err); err != nil {
		cancel()
		return nil, err
	}
	return c, nil
}

// boundTransport ends a request with ctx, as client-go's dialers take none. It also closes the request's
// socket then, since an orderly close has to write, and would wait on a dead path until the kernel gives up.
type boundTransport struct {
	ctx  context.Context
	next http.RoundTripper
}

func (t boundTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	return t.next.RoundTrip(request.WithContext(httptrace.WithClientTrace(t.ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		context.AfterFunc(t.ctx, func() { time.AfterFunc(closeTimeout, func() { _ = info.Conn.Close() }) })
	}})))
}

func (c *Conn) dial(ctx context.Context, config *rest.Config, target *url.URL, port int32) error {
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return boundTransport{ctx, next} })
	overWebSocket, err := portforward.NewSPDYOverWebsocketDialerForStreaming(target, config)
	if err != nil {
		return err
	}
	transport, upgrader, err := spdy.RoundTripperFor(config)
	if err != nil {
		return err
	}
	overSPDY := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, http.MethodPost, target)
	upgraded, _, err := portforward.NewFallbackDialerForStreaming(overWebSocket, overSPDY, NeedsSPDY).Dial(portforward.PortForwardProtocolV1Name)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = upgraded.Close() })
	return c.open(ctx, upgraded, port)
}

// Conn is one connection to a port of a pod. It is a net.Conn whose deadlines do nothing: close it to end a wait.
type Conn struct {
	data httpstream.Stream
	// result waits for the error stream to end, and returns io.EOF if all went well.
	result  func() error
	cancel  func()
	address address
}

func (c *Conn) open(ctx context.Context, conn httpstream.Connection, port int32) error {
	create := func(streamType string) (httpstream.Stream, error) {
		headers := http.Header{}
		headers.Set(v1.StreamType, streamType)
		headers.Set(v1.PortHeader, strconv.Itoa(int(port)))
		headers.Set(v1.PortForwardRequestIDHeader, "0")
		return conn.CreateStream(headers)
	}
	errorStream, err := create(v1.StreamTypeError)
	if err != nil {
		return err
	}
	_ = errorStream.Close() // only the other side writes to it
	if c.data, err = create(v1.StreamTypeData); err != nil {
		return err
	}
	c.result = sync.OnceValue(func() error {
		if message, _ := io.ReadAll(errorStream); len(message) > 0 {
			return errors.New(string(message))
		}
		// The streams of a lost connection end as if the pod had closed them. A server leaves the connection open.
		select {
		case <-conn.CloseChan():
			return errLost
		case <-ctx.Done():
			return net.ErrClosed
		default:
			return io.EOF
		}
	})
	// An unread message would hold up the data.
	go func() { _ = c.result() }()
	return nil
}

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.data.Read(p)
	if errors.Is(err, io.EOF) {
		err = c.result()
	}
	return n, err
}

func (c *Conn) Write(p []byte) (int, error) { return c.data.Write(p) }

// CloseWrite tells the pod that no more is coming.
func (c *Conn) CloseWrite() error { return c.data.Close() }

func (c *Conn) Close() error {
	c.cancel()
	return nil
}

func (c *Conn) LocalAddr() net.Addr              { return c.address }
func (c *Conn) RemoteAddr() net.Addr             { return c.address }
func (c *Conn) SetDeadline(time.Time) error      { return nil }
func (c *Conn) SetReadDeadline(time.Time) error  { return nil }
func (c *Conn) SetWriteDeadline(time.Time) error { return nil }

type address string

func (a address) Network() string { return "portforward" }
func (a address) String() string  { return string(a) }
