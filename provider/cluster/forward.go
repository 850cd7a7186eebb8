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
)

// Dial implements provider.Dialer. That the port refuses shows only in the first Read.
func (c *cluster) Dial(ctx context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error) {
	seen, s, err := c.reach(pod)
	if err != nil {
		return nil, err
	}
	if seen.remote == nil || seen.ended() {
		return nil, provider.ErrNotRunning
	}
	url := c.podRequest(seen.remote, "portforward").URL()
	overWebSocket, err := portforward.NewSPDYOverWebsocketDialerForStreaming(url, c.client.config)
	if err != nil {
		return nil, err
	}
	transport, upgrader, err := spdy.RoundTripperFor(c.client.config)
	if err != nil {
		return nil, err
	}
	overSPDY := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, http.MethodPost, url)
	dialer := portforward.NewFallbackDialerForStreaming(overWebSocket, overSPDY, needsSPDY)

	// The dialers take no context.
	ctx, cancel := s.bind(ctx, 0)
	f := &forward{hangUp: cancel}
	dialled := make(chan error, 1)
	go func() {
		conn, _, err := dialer.Dial(portforward.PortForwardProtocolV1Name)
		if err == nil {
			context.AfterFunc(ctx, func() { _ = conn.Close() })
			err = f.open(conn, port)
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

// forward is one connection to a port of a remote pod.
type forward struct {
	data httpstream.Stream
	// outcome waits for the remote kubelet's verdict on the connection.
	outcome func() error
	hangUp  func()
}

func (f *forward) open(conn httpstream.Connection, port int32) error {
	create := func(streamType string) (httpstream.Stream, error) {
		headers := http.Header{}
		headers.Set(v1.StreamType, streamType)
		headers.Set(v1.PortHeader, strconv.Itoa(int(port)))
		headers.Set(v1.PortForwardRequestIDHeader, "0")
		return conn.CreateStream(headers)
	}
	verdict, err := create(v1.StreamTypeError)
	if err != nil {
		return err
	}
	_ = verdict.Close() // only the other side writes to it
	if f.data, err = create(v1.StreamTypeData); err != nil {
		return err
	}
	f.outcome = sync.OnceValue(func() error {
		if message, _ := io.ReadAll(verdict); len(message) > 0 {
			return errors.New(string(message))
		}
		return io.EOF
	})
	// An unread message would hold up the data.
	go func() { _ = f.outcome() }()
	return nil
}

func (f *forward) Read(p []byte) (int, error) {
	n, err := f.data.Read(p)
	if errors.Is(err, io.EOF) {
		err = f.outcome()
	}
	return n, err
}

func (f *forward) Write(p []byte) (int, error) { return f.data.Write(p) }

// CloseWrite tells the pod that no more is coming.
func (f *forward) CloseWrite() error { return f.data.Close() }

func (f *forward) Close() error {
	f.hangUp()
	return nil
}
