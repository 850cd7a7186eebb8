package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
)

// command prepares the real kubectl, as the administrator, in the node's namespace.
func (n *node) command(args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(n.t.Context(), patience)
	n.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, suite.tools.Kubectl, append([]string{"--namespace=" + n.Name}, args...)...)
	cmd.Env = []string{"KUBECONFIG=" + suite.cluster.Kubeconfig, "HOME=" + filepath.Join(suite.dir, "home"), "PATH=" + os.Getenv("PATH")}
	return cmd
}

// kubectl expects success, and returns the standard output.
func (n *node) kubectl(args ...string) string {
	n.t.Helper()
	return succeed(n.t, n.command(args...))
}

type outcome struct {
	Stdout, Stderr string
	Code           int
}

func execute(t *testing.T, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func succeed(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	result := execute(t, cmd)
	if result.Code != 0 {
		t.Fatalf("%q exited with %d:\n%s%s", cmd.Args[1:], result.Code, result.Stdout, result.Stderr)
	}
	return result.Stdout
}

// transcript collects the output of a command that is still running.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

// follow starts the command, which the end of the test ends at the latest.
func follow(t *testing.T, cmd *exec.Cmd) *transcript {
	t.Helper()
	out := &transcript{}
	cmd.Stdout, cmd.Stderr = out, out
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return out
}

func (s *transcript) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

func (s *transcript) await(t *testing.T, part string) {
	t.Helper()
	eventually(t, fmt.Sprintf("%q in kubectl's output", part), func(context.Context) error {
		if text := s.String(); !strings.Contains(text, part) {
			return fmt.Errorf("it ends with %q", text[max(0, len(text)-1000):])
		}
		return nil
	})
}

// anonymous reaches the node's kubelet API directly, whatever certificate that shows.
func (n *node) anonymous() *rest.Config {
	n.t.Helper()
	return &rest.Config{
		Host:            fmt.Sprintf("https://127.0.0.1:%d", n.object().Status.DaemonEndpoints.KubeletEndpoint.Port),
		TLSClientConfig: rest.TLSClientConfig{Insecure: true},
		Timeout:         patience,
	}
}

// as is anonymous with the user's client certificate.
func (n *node) as(user controlplane.User) *rest.Config {
	n.t.Helper()
	pair, err := suite.cluster.CA.Issue(user)
	check(n.t, err)
	config := n.anonymous()
	config.CertData, config.KeyData = pair.Cert, pair.Key
	return config
}

// request returns a response's status and body.
func request(t *testing.T, config *rest.Config, method, path string) (int, string) {
	t.Helper()
	client, err := rest.HTTPClientFor(config)
	check(t, err)
	defer client.CloseIdleConnections()
	req, err := http.NewRequestWithContext(t.Context(), method, config.Host+path, nil)
	check(t, err)
	response, err := client.Do(req)
	check(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check(t, err)
	return response.StatusCode, string(body)
}

// fetch expects the kubelet API to answer the administrator with a 200.
func (n *node) fetch(path string) string {
	n.t.Helper()
	status, body := request(n.t, n.as(controlplane.Admin()), http.MethodGet, path)
	if status != http.StatusOK {
		n.t.Fatalf("GET %s: %d %s", path, status, body)
	}
	return body
}
