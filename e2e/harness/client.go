package harness

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// Command prepares the real kubectl, as the administrator, in the node's namespace.
func (n *Node) Command(args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(n.T.Context(), expect.Patience)
	n.T.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, Suite.Tools.Kubectl, append([]string{"--namespace=" + n.Name}, args...)...)
	cmd.Env = []string{"KUBECONFIG=" + n.Cluster.Kubeconfig, "HOME=" + filepath.Join(Suite.dir, "home"), "PATH=" + os.Getenv("PATH")}
	return cmd
}

// Kubectl expects success, and returns the standard output.
func (n *Node) Kubectl(args ...string) string {
	n.T.Helper()
	return Succeed(n.T, n.Command(args...))
}

type Outcome struct {
	Stdout, Stderr string
	Code           int
}

func Execute(t *testing.T, cmd *exec.Cmd) Outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return Outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func Succeed(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	result := Execute(t, cmd)
	if result.Code != 0 {
		t.Fatalf("%q exited with %d:\n%s%s", cmd.Args[1:], result.Code, result.Stdout, result.Stderr)
	}
	return result.Stdout
}

// Anonymous reaches the node's kubelet API directly, whatever certificate that shows.
func (n *Node) Anonymous() *rest.Config {
	n.T.Helper()
	status, host := n.Object().Status, "127.0.0.1"
	if n.Netns != "" {
		host = status.Addresses[0].Address
	}
	return &rest.Config{
		Host:            "https://" + net.JoinHostPort(host, fmt.Sprint(status.DaemonEndpoints.KubeletEndpoint.Port)),
		TLSClientConfig: rest.TLSClientConfig{Insecure: true},
		Timeout:         expect.Patience,
	}
}

// As is Anonymous with the user's client certificate.
func (n *Node) As(user controlplane.User) *rest.Config {
	n.T.Helper()
	pair, err := n.Cluster.CA.Issue(user)
	expect.NoError(n.T, err)
	config := n.Anonymous()
	config.CertData, config.KeyData = pair.Cert, pair.Key
	return config
}

// Request returns a response's status and body.
func Request(t *testing.T, config *rest.Config, method, path string) (int, string) {
	t.Helper()
	client, err := rest.HTTPClientFor(config)
	expect.NoError(t, err)
	defer client.CloseIdleConnections()
	req, err := http.NewRequestWithContext(t.Context(), method, config.Host+path, nil)
	expect.NoError(t, err)
	response, err := client.Do(req)
	expect.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	expect.NoError(t, err)
	return response.StatusCode, string(body)
}

// Fetch expects the kubelet API to answer the administrator with a 200.
func (n *Node) Fetch(path string) string {
	n.T.Helper()
	status, body := Request(n.T, n.As(controlplane.Admin()), http.MethodGet, path)
	if status != http.StatusOK {
		n.T.Fatalf("GET %s: %d %s", path, status, body)
	}
	return body
}
