package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// healthAddress reads from an agent's log where the health listener of its latest run is.
func healthAddress(t *testing.T, log string) *rest.Config {
	t.Helper()
	var matches [][]string
	expect.Eventually(t, "the health listener", func(context.Context) error {
		text, err := os.ReadFile(log)
		if matches = regexp.MustCompile(`serving health checks.* address=(\S+)`).FindAllStringSubmatch(string(text), -1); err == nil && matches == nil {
			return fmt.Errorf("the log has only %q", text)
		}
		return err
	})
	return &rest.Config{Host: "http://" + matches[len(matches)-1][1], Timeout: expect.Patience}
}

// askHealth returns the status and body of a page of the node's health listener.
func askHealth(n *harness.Node, path string) (int, string) {
	n.T.Helper()
	return harness.Request(n.T, healthAddress(n.T, n.Log()), http.MethodGet, path)
}

// awaitHealth waits for an answer that, written as "<status> <body>", begins with want.
func awaitHealth(t *testing.T, n *harness.Node, path, want string) {
	t.Helper()
	expect.Eventually(t, path, func(context.Context) error {
		status, body := askHealth(n, path)
		if got := fmt.Sprint(status, " ", body); !strings.HasPrefix(got, want) {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return nil
	})
}
