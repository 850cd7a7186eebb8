package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
)

func (n *node) expectNoNode() {
	n.t.Helper()
	if _, err := n.admin.CoreV1().Nodes().Get(n.t.Context(), n.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		n.t.Errorf("the Node was registered (error: %v)", err)
	}
}

// awaitRefusals waits until the agent has run into the cut proxy again and again.
func (n *node) awaitRefusals() {
	n.t.Helper()
	before := n.proxy.refused.Load()
	eventually(n.t, "the agent to try the API server", func(context.Context) error {
		if tries := n.proxy.refused.Load() - before; tries < 3 {
			return fmt.Errorf("%d tries", tries)
		}
		return nil
	})
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func TestStartupWaitsForTheAPIServer(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.proxy.cut()
	n.launch()
	n.awaitRefusals()
	n.stop()

	n.launch()
	n.awaitRefusals()
	n.proxy.restore()
	n.awaitServing()
}

func TestStartupGivesUpAtTheTimeout(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_STARTUP_TIMEOUT=2s")
	n.proxy.cut()
	code, output := runToExit(t, n.Agent)
	equal(t, "exit code", code, 1)
	contains(t, "the output", output, "VKUBELET_STARTUP_TIMEOUT")
}

func TestStartupRegistersNoNodeWithoutItsPort(t *testing.T) {
	t.Parallel()
	port := fmt.Sprint(portOf(listen(t)))
	n := newNode(t, "KUBELET_PORT="+port)
	code, output := runToExit(t, n.Agent)
	equal(t, "exit code", code, 1)
	contains(t, "the output", output, port, "in use")
	n.expectNoNode()
}

func TestStartupRegistersNoNodeBeforeItsPodsAreKnown(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	user := n.Name + "-without-pods"
	n.grant(user, rbacv1.PolicyRule{
		Verbs: []string{"*"}, APIGroups: []string{"", "coordination.k8s.io"},
		Resources: []string{"nodes", "nodes/status", "leases", "services", "events"},
	})
	n.actAs(controlplane.User{Name: user})
	n.launch()
	n.awaitLog("pods is forbidden")
	n.expectNoNode()

	n.grant(user, rbacv1.PolicyRule{Verbs: []string{"*"}, APIGroups: []string{"*"}, Resources: []string{"*"}})
	n.awaitServing()
}

func TestStateDirRefusesASecondAgent(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	code, output := runToExit(t, n.Agent)
	equal(t, "exit code", code, 1)
	contains(t, "the output", output, n.StateDir(), "another")
	n.run(n.pod("first-agent-still-works", idle))
}

func TestStateDirIsPrivate(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	info, err := os.Stat(n.StateDir())
	check(t, err)
	want := fs.FileMode(0o700)
	if os.Geteuid() == 0 {
		want = 0o711 // Pods pass through it to their own folders.
	}
	equal(t, "mode", info.Mode().Perm(), want)
}

func TestStateDirOfANewerOrDamagedFormatIsRefusedAndKept(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.create(n.pod("kept", "echo precious"))
	n.await(pod, "finish", finished)
	n.stop()
	format := filepath.Join(n.StateDir(), "format")
	original, err := os.ReadFile(format)
	check(t, err)

	for content, word := range map[string]string{"999\n": "newer", "\x00garbage": "damaged"} {
		check(t, os.WriteFile(format, []byte(content), 0o600))
		code, output := runToExit(t, n.Agent)
		equal(t, "exit code", code, 1)
		contains(t, "the output", output, n.StateDir(), word)
		after, err := os.ReadFile(format)
		check(t, err)
		equal(t, "the format file", string(after), content)
	}

	check(t, os.WriteFile(format, original, 0o600))
	n.start()
	equal(t, "logs", n.logs(pod), "precious\n")
}
