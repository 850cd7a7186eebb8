package httpapi_test

import (
	"context"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/provider"
)

func TestLocalSocketIsPrivateReplacesAStaleOneAndGoesWithTheAgent(t *testing.T) {
	stateDir := filepath.Join(t.TempDir(), strings.Repeat("long", 50))
	must(t, os.Mkdir(stateDir, 0o711))
	stale, err := httpapi.ListenLocal(stateDir)
	must(t, err)
	defer stale.Close()
	listener, err := httpapi.ListenLocal(stateDir)
	must(t, err)
	for path, want := range map[string]fs.FileMode{"local": fs.ModeDir | 0o700, "local/agent.sock": fs.ModeSocket | 0o600} {
		info, err := os.Stat(filepath.Join(stateDir, path))
		must(t, err)
		if info.Mode() != want {
			t.Errorf("%s has mode %v, want %v", path, info.Mode(), want)
		}
	}

	ctx, stop := context.WithCancel(t.Context())
	served := make(chan error, 1)
	go func() {
		served <- httpapi.ServeLocal(ctx, listener, httpapi.LocalOptions{
			Pods: onePod{}, Provider: func() provider.Provider { return backend{} }, Log: slog.New(slog.DiscardHandler),
		})
	}()
	client := http.Client{Transport: &http.Transport{
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return httpapi.DialLocal(ctx, stateDir) },
		DisableKeepAlives: true,
	}}
	for path, want := range map[string]string{"/pods": `"name":"web"`, "/configz": "does not serve", "/debug/pprof/heap": "does not serve"} {
		response, err := client.Get("http://agent" + path)
		must(t, err)
		body, err := io.ReadAll(response.Body)
		must(t, err)
		must(t, response.Body.Close())
		if !strings.Contains(string(body), want) {
			t.Errorf("%s gave %q, want %q", path, body, want)
		}
	}

	stop()
	must(t, await(t, served))
	if left, err := os.ReadDir(stateDir); err != nil || len(left) > 0 {
		t.Errorf("%v is left; error %v", left, err)
	}
}
