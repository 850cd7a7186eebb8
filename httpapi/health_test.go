package httpapi_test

import (
	"context"
	"errors"
	"net/http"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/httpapi"
)

func TestHealth(t *testing.T) {
	good := httpapi.Check{Name: "heartbeat", Run: func(context.Context) error { return nil }}
	bad := httpapi.Check{Name: "api-server", Run: func(context.Context) error { return errors.New("unreachable") }}
	listener := listen(t)
	ctx, cancel := context.WithCancel(t.Context())
	served := make(chan error, 1)
	go func() {
		served <- httpapi.ServeHealth(ctx, listener, &httpapi.Health{Live: []httpapi.Check{good}, Ready: []httpapi.Check{good, bad}}, http.NotFoundHandler())
	}()
	n := &node{T: t, config: &rest.Config{Host: "http://" + listener.Addr().String()}, client: &http.Client{Transport: &http.Transport{}}}
	for _, c := range []struct {
		path   string
		status int
		body   string
	}{
		{"/healthz", 200, "ok"},
		{"/healthz?verbose", 200, "[+]heartbeat ok\nhealthz check passed\n"},
		{"/readyz", 500, "[-]api-server failed: unreachable\nreadyz check failed\n"},
		{"/readyz?verbose", 500, "[+]heartbeat ok\n[-]api-server failed: unreachable\nreadyz check failed\n"},
		{"/pods", 404, "404 page not found\n"},
	} {
		if got := n.expect("", "GET", c.path, c.status, ""); got != c.body {
			t.Errorf("%s: got %q, want %q", c.path, got, c.body)
		}
	}
	cancel()
	must(t, await(t, served))
}
