package portforward_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	server "k8s.io/cri-streaming/pkg/streaming/portforward"

	"github.com/vkubelet/vkubelet/provider/tunnel/portforward"
)

func TestADialThatGetsNoAnswerLeavesNoSocket(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	ctx, cancel := context.WithCancel(t.Context())
	closed := make(chan error)
	go func() {
		conn, err := listener.Accept()
		if err == nil {
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(time.Minute))
			_, _ = conn.Read(make([]byte, 1))
			cancel()
			_, err = io.Copy(io.Discard, conn)
		}
		closed <- err
	}()
	target := &url.URL{Scheme: "http", Host: listener.Addr().String()}
	if _, err := portforward.Dial(ctx, &rest.Config{Host: target.String()}, target, 80); !errors.Is(err, context.Canceled) {
		t.Errorf("the dial gave %v", err)
	}
	if err := <-closed; err != nil {
		t.Errorf("the socket was not closed: %v", err)
	}
}

type forwarder func(io.Writer)

func (f forwarder) PortForward(_ context.Context, _, _ string, _ int32, client io.ReadWriteCloser) error {
	f(client)
	return nil
}

func TestOnlyThePodEndsItsData(t *testing.T) {
	for _, lost := range []bool{false, true} {
		hijacked := make(chan net.Conn, 1)
		pod := forwarder(func(client io.Writer) {
			_, _ = io.WriteString(client, "some")
			if lost {
				socket := (<-hijacked).(*net.TCPConn)
				_ = socket.CloseWrite()
			}
		})
		api := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost { // not a WebSocket
				server.ServePortForward(w, r, pod, "pod", "uid", nil, time.Minute, time.Minute, server.SupportedProtocols)
			}
		}))
		api.Config.ConnState = func(conn net.Conn, state http.ConnState) {
			if state == http.StateHijacked {
				hijacked <- conn
			}
		}
		api.Start()
		t.Cleanup(api.Close)
		conn, err := portforward.Dial(t.Context(), &rest.Config{Host: api.URL}, &url.URL{Scheme: "http", Host: api.Listener.Addr().String()}, 80)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := io.ReadAll(conn); string(got) != "some" || (err != nil) != lost {
			t.Errorf("with lost = %v, read %q and then %v", lost, got, err)
		}
	}
}
