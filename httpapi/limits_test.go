package httpapi_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport/websocket"

	"github.com/vkubelet/vkubelet/provider"
)

func TestMostStreams(t *testing.T) {
	n := startNode(t, backend{logs: func(ctx context.Context, _ provider.ContainerRef, opts provider.LogOptions, _ io.Writer) error {
		if opts.Follow {
			<-ctx.Done()
		}
		return nil
	}})
	n.client.Transport.(*http.Transport).ForceAttemptHTTP2 = true // to spare 1,000 handshakes
	const logs = "/containerLogs/default/web/app"
	var last io.Closer
	for i := range 1000 {
		response := n.open("admin", http.MethodGet, logs+"?follow=true")
		defer func() { _ = response.Body.Close() }()
		if last = response.Body; response.StatusCode != http.StatusOK {
			t.Fatalf("stream %d got %s", i+1, response.Status)
		}
	}
	for _, path := range []string{logs, "/exec/default/web/app", "/attach/default/web/app", "/portForward/default/web"} {
		n.get(path, http.StatusTooManyRequests, "at most 1000 streams")
	}
	n.get("/pods", http.StatusOK, "web")

	must(t, last.Close())
	freed := make(chan struct{})
	go func() {
		defer close(freed)
		for status := 0; status != http.StatusOK; {
			response := n.open("admin", http.MethodGet, logs)
			status, _ = response.StatusCode, response.Body.Close()
		}
	}()
	await(t, freed)
}

func TestLargestRequest(t *testing.T) {
	n := startNode(t, backend{logs: func(context.Context, provider.ContainerRef, provider.LogOptions, io.Writer) error { return nil }})
	tlsConfig, err := rest.TLSConfigFor(n.config)
	must(t, err)
	request := func(query string, declared int, body string) string {
		return fmt.Sprintf("GET /containerLogs/default/web/app?%s HTTP/1.1\r\nHost: node\r\nAuthorization: Bearer admin\r\nContent-Length: %d\r\n\r\n%s",
			query, declared, body)
	}
	ofLength := func(length int) string { return request(strings.Repeat("x", length-len(request("", 0, ""))), 0, "") }
	for _, c := range []struct {
		name, request string
		status        int
		text          string
	}{
		{"head at the limit", ofLength(1 << 20), http.StatusOK, ""},
		{"head past the limit and net/http's 4 KiB of slack", ofLength(1<<20 + 4<<10 + 1), http.StatusRequestHeaderFieldsTooLarge, "Too Large"},
		{"parameters at the limit", request(strings.Repeat("a&", 9999)+"a", 0, ""), http.StatusOK, ""},
		{"one parameter more", request(strings.Repeat("a&", 10000)+"a", 0, ""), http.StatusBadRequest, "exceeded limit"},
		{"body at the limit", request("", 64<<10, strings.Repeat("x", 64<<10)), http.StatusOK, ""},
		{"one byte more, and none sent", request("", 64<<10+1, ""), http.StatusRequestEntityTooLarge, "at most 65536 bytes"},
	} {
		conn, err := tls.Dial("tcp", strings.TrimPrefix(n.config.Host, "https://"), tlsConfig)
		must(t, err)
		go func() { _, _ = io.WriteString(conn, c.request) }()
		response, err := http.ReadResponse(bufio.NewReader(conn), nil)
		must(t, err)
		body, _ := io.ReadAll(response.Body)
		if response.StatusCode != c.status || !strings.Contains(string(body), c.text) {
			t.Errorf("%s: got %s %q", c.name, response.Status, body)
		}
		_, _ = response.Body.Close(), conn.Close()
	}
}

func TestMostForwardedConnections(t *testing.T) {
	dialled := make(chan net.Conn, 1)
	n := startNode(t, backend{dial: func(context.Context, types.UID, int32) (io.ReadWriteCloser, error) {
		ours, pods := net.Pipe()
		dialled <- pods
		return ours, nil
	}})
	connect := n.forwardStreams()
	var lastFailure io.Reader
	var lastPod net.Conn
	for id := range 2000 {
		lastFailure, lastPod = connect(id), await(t, dialled)
	}
	if text, _ := io.ReadAll(connect(2000)); !strings.Contains(string(text), "at most 2000 connections") {
		t.Errorf("one connection more got %q", text)
	}
	must(t, lastPod.Close())
	if text, _ := io.ReadAll(lastFailure); len(text) > 0 {
		t.Errorf("an open connection failed: %s", text)
	}
	connect(2001)
	await(t, dialled)
}

func TestMostPortsInAWebSocket(t *testing.T) {
	n, _ := startPod(t)
	open := func(ports int) error {
		transport, holder, err := websocket.RoundTripperFor(n.config)
		must(t, err)
		target := n.config.Host + "/portForward/default/web?port=80" + strings.Repeat(",80", ports-1)
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, target, nil)
		must(t, err)
		conn, err := websocket.Negotiate(transport, holder, request, "v4.channel.k8s.io")
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		for range 2 * ports { // each channel starts with its port
			_, _, err := conn.ReadMessage()
			must(t, err)
		}
		return nil
	}
	must(t, open(128))
	if err := open(129); err == nil || !strings.Contains(err.Error(), "at most 128 ports") {
		t.Errorf("got %v, want a refusal", err)
	}
}
