package portforward_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/url"
	"testing"
	"time"

	"k8s.io/client-go/rest"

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
