package httpapi

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/cri-streaming/pkg/streaming/portforward"

	"github.com/vkubelet/vkubelet/provider"
)

// halfCloseTimeout is how long a pod may go on answering after the client stopped
// sending. The protocol does not tell such a client from one that has left.
const halfCloseTimeout = 30 * time.Second

// maxWebSocketPorts is what the protocol can number: a port takes two of 256 channels.
const maxWebSocketPorts = 128

func (k *kubelet) portForward(w http.ResponseWriter, r *http.Request) error {
	dialer, ok := k.Provider.(provider.Dialer)
	if !ok {
		return unsupported("port-forward")
	}
	opts, err := portforward.NewV4Options(r)
	if err != nil {
		return refusef(http.StatusBadRequest, "invalid parameter port: %v", err)
	}
	if len(opts.Ports) > maxWebSocketPorts {
		return refusef(http.StatusBadRequest, "invalid parameter port: at most %d ports fit in one WebSocket", maxWebSocketPorts)
	}
	pod, err := k.findPod(r)
	if err != nil {
		return err
	}
	return k.upgraded(w, r, func(w *hijacker, r *http.Request) {
		f := forwarder{session: r.Context(), dialer: dialer, open: k.forwarded}
		portforward.ServePortForward(w, r, f, pod.Name, string(pod.UID), opts, streamIdleTimeout, streamCreationTimeout, portforward.SupportedProtocols)
	})
}

type forwarder struct {
	// session replaces the context that the library passes, which never ends.
	session context.Context
	dialer  provider.Dialer
	open    *semaphore.Weighted
}

// PortForward reports a failure to connect only. Any error ends all of kubectl's
// forwards, which one connection's reset should not.
func (f forwarder) PortForward(_ context.Context, _, uid string, port int32, client io.ReadWriteCloser) (err error) {
	defer func() {
		if err != nil {
			// The library resets the stream, and a client whose stream it has yet to accept
			// then never reads why. A write waits for the acceptance.
			_, _ = client.Write(nil)
		}
	}()
	if !f.open.TryAcquire(1) {
		return fmt.Errorf("this node forwards at most %d connections at once", maxForwarded)
	}
	defer f.open.Release(1)
	ctx, cancel := context.WithCancel(f.session)
	defer cancel()
	pod, err := f.dialer.Dial(ctx, types.UID(uid), port)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = pod.Close() })

	go func() {
		defer cancel()
		if _, err := io.Copy(pod, client); err != nil {
			// Unread data would block the other streams of the connection.
			_, _ = io.Copy(io.Discard, client)
		}
		if halfCloser, ok := pod.(interface{ CloseWrite() error }); ok {
			_ = halfCloser.CloseWrite()
		}
		select {
		case <-ctx.Done():
		case <-time.After(halfCloseTimeout):
		}
	}()
	_, _ = io.Copy(client, pod)
	return nil
}
