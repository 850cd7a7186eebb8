package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// Dial implements provider.Dialer. A refused connection shows only in the first Read.
func (c *cluster) Dial(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	pod, conn, err := c.streamTarget(uid)
	if err != nil {
		return nil, err
	}
	if pod.remote == nil || pod.ended() {
		return nil, provider.ErrNotRunning
	}
	url := c.podRequest(pod.remote, "portforward").URL()
	overWebSocket, err := portforward.NewSPDYOverWebsocketDialerForStreaming(url, c.client.Config)
	if err != nil {
		return nil, err
	}
	transport, upgrader, err := spdy.RoundTripperFor(c.client.Config)
	if err != nil {
		return nil, err
	}
	overSPDY := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, http.MethodPost, url)
	dialer := portforward.NewFallbackDialerForStreaming(overWebSocket, overSPDY, needsSPDY)

	// The dialers take no context.
	ctx, cancel := remoteapi.Bind(ctx, conn.ctx, 0)
	f := &forwardedPort{cancel: cancel}
	dialled := make(chan error, 1)
	go func() {
		upgraded, _, err := dialer.Dial(portforward.PortForwardProtocolV1Name)
		if err == nil {
			context.AfterFunc(ctx, func() { _ = upgraded.Close() })
			err = f.open(upgraded, port)
		}
		dialled <- err
	}()
	select {
	case err = <-dialled:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil {
		cancel()
		return nil, fmt.Errorf("forward to port %d of the remote pod: %w", port, err)
	}
	return f, nil
}

// forwardedPort is one connection to a port of a remote pod.
type forwardedPort struct {
	data httpstream.Stream
	// result waits for the error stream to end, and returns io.EOF if it was empty.
	result func() error
	cancel func()
}

func (f *forwardedPort) open(conn httpstream.Connection, port int32) error {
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
	if f.data, err = create(v1.StreamTypeData); err != nil {
		return err
	}
	f.result = sync.OnceValue(func() error {
		if message, _ := io.ReadAll(errorStream); len(message) > 0 {
			return errors.New(string(message))
		}
		return io.EOF
	})
	// An unread message would hold up the data.
	go func() { _ = f.result() }()
	return nil
}

func (f *forwardedPort) Read(p []byte) (int, error) {
	n, err := f.data.Read(p)
	if errors.Is(err, io.EOF) {
		err = f.result()
	}
	return n, err
}

func (f *forwardedPort) Write(p []byte) (int, error) { return f.data.Write(p) }

// CloseWrite tells the pod that no more is coming.
func (f *forwardedPort) CloseWrite() error { return f.data.Close() }

func (f *forwardedPort) Close() error {
	f.cancel()
	return nil
}
