package httpapi_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/client-go/transport/websocket"
	"k8s.io/streaming/pkg/httpstream"
)

// startPod returns a node whose pod listens on port 80, and that listener.
func startPod(t *testing.T) (*node, net.Listener) {
	pod := listen(t)
	return startNode(t, backend{dial: func(_ context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
		if uid != "uid-1" || port != 80 {
			return nil, errors.New("connection refused")
		}
		return net.Dial("tcp", pod.Addr().String())
	}}), pod
}

func (n *node) forwardDialer() httpstream.Dialer {
	transport, upgrader, err := spdy.RoundTripperFor(n.config)
	must(n.T, err)
	target, err := url.Parse(n.config.Host + "/portForward/default/web")
	must(n.T, err)
	return spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, "POST", target)
}

// forwardStreams returns a function that opens one connection's streams to port 80, as kubectl does.
func (n *node) forwardStreams() func(id int) (failure io.Reader) {
	conn, _, err := n.forwardDialer().Dial(portforward.PortForwardProtocolV1Name)
	must(n.T, err)
	n.Cleanup(func() { _ = conn.Close() })
	open := func(id int, kind string) io.Reader {
		headers := http.Header{}
		headers.Set(v1.StreamType, kind)
		headers.Set(v1.PortHeader, "80")
		headers.Set(v1.PortForwardRequestIDHeader, strconv.Itoa(id))
		stream, err := conn.CreateStream(headers)
		must(n.T, err)
		return stream
	}
	return func(id int) io.Reader {
		failure := open(id, v1.StreamTypeError)
		open(id, v1.StreamTypeData)
		return failure
	}
}

// forward runs kubectl's port-forwarder until stop is closed, and returns its address.
func (n *node) forward(stop chan struct{}) (address string, ended chan error) {
	ready, ended := make(chan struct{}), make(chan error, 1)
	forwarder, err := portforward.NewOnAddressesForStreaming(n.forwardDialer(), []string{"127.0.0.1"}, []string{":80"}, stop, ready, io.Discard, io.Discard)
	must(n.T, err)
	go func() { ended <- forwarder.ForwardPorts() }()
	await(n.T, ready)
	ports, err := forwarder.GetPorts()
	must(n.T, err)
	return fmt.Sprintf("127.0.0.1:%d", ports[0].Local), ended
}

func connect(t *testing.T, address string, pod net.Listener) (client, server net.Conn) {
	client, err := net.Dial("tcp", address)
	must(t, err)
	server, err = pod.Accept()
	must(t, err)
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	return client, server
}

func TestPortForwardAnswersAfterAHalfClose(t *testing.T) {
	n, pod := startPod(t)
	stop := make(chan struct{})
	address, ended := n.forward(stop)
	request := bytes.Repeat([]byte("ping"), 1<<18)
	for range 2 {
		client, server := connect(t, address, pod)
		go func() {
			got, _ := io.ReadAll(server)
			_, _ = server.Write(got)
			_ = server.Close()
		}()
		_, err := client.Write(request)
		must(t, errors.Join(err, client.(*net.TCPConn).CloseWrite()))
		if reply, err := io.ReadAll(client); err != nil || !bytes.Equal(reply, request) {
			t.Errorf("got %d bytes and error %v, want the %d sent", len(reply), err, len(request))
		}
	}

	_, server := connect(t, address, pod)
	close(stop)
	must(t, await(t, ended))
	if _, err := io.ReadAll(server); err != nil {
		t.Errorf("the pod's connection did not end with the client's: %v", err)
	}
}

// The failure races with the acceptance of the stream, so it takes many tries to lose.
func TestPortForwardTellsWhyItFailedAtOnce(t *testing.T) {
	n := startNode(t, backend{dial: func(context.Context, types.UID, int32) (io.ReadWriteCloser, error) {
		return nil, errors.New("connection refused")
	}})
	connect := n.forwardStreams()
	for id := range 1000 {
		if text, _ := io.ReadAll(connect(id)); !strings.Contains(string(text), "connection refused") {
			t.Fatalf("connection %d got %q", id, text)
		}
	}
}

func TestPortForwardEndsAtShutdown(t *testing.T) {
	n, pod := startPod(t)
	stop := make(chan struct{})
	defer close(stop)
	address, ended := n.forward(stop)
	connect(t, address, pod)
	n.stop()
	if err := await(t, ended); !errors.Is(err, portforward.ErrLostConnectionToPod) {
		t.Errorf("got %v, want a lost connection", err)
	}
}

func TestPortForwardOverWebSocket(t *testing.T) {
	n, pod := startPod(t)
	go func() {
		if conn, err := pod.Accept(); err == nil {
			_, _ = io.CopyN(conn, conn, 5)
			_ = conn.Close()
		}
	}()
	// exchange returns what came on the data and error channels, each led by the port.
	exchange := func(port string) (channels [2]string, err error) {
		transport, holder, err := websocket.RoundTripperFor(n.config)
		must(t, err)
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, n.config.Host+"/portForward/default/web/uid-1?port="+port, nil)
		must(t, err)
		conn, err := websocket.Negotiate(transport, holder, request, "v4.channel.k8s.io")
		if err != nil {
			return channels, err
		}
		defer func() { _ = conn.Close() }()
		const binaryMessage = 2
		must(t, conn.WriteMessage(binaryMessage, []byte("\x00hello")))
		for {
			_, message, err := conn.ReadMessage()
			if err != nil {
				return channels, nil
			}
			channels[message[0]] += string(message[1:])
		}
	}
	if got, err := exchange("80"); err != nil || got != [2]string{"\x50\x00hello", "\x50\x00"} {
		t.Errorf("open port: got %q, %v", got, err)
	}
	if got, err := exchange("81"); err != nil || !strings.Contains(got[1], "connection refused") {
		t.Errorf("closed port: got %q, %v", got, err)
	}
	if _, err := exchange("70000"); err == nil || !strings.Contains(err.Error(), "invalid parameter port") {
		t.Errorf("bad port: got %v", err)
	}
}
