package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func awaitTrue(t *testing.T, what string, condition func() bool) {
	t.Helper()
	expect.Eventually(t, what, func(context.Context) error {
		if !condition() {
			return fmt.Errorf("not so after %s", expect.Patience)
		}
		return nil
	})
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func serveOn(t *testing.T, listener net.Listener, handler http.Handler) {
	server := &http.Server{Handler: handler, ReadHeaderTimeout: expect.Patience}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
}

// serveHTTP returns the handler's port.
func serveHTTP(t *testing.T, handler http.HandlerFunc) int32 {
	t.Helper()
	listener := harness.Listen(t)
	serveOn(t, listener, handler)
	return harness.PortOf(listener)
}
