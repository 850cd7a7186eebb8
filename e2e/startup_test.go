package e2e

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func expectNoNode(n *harness.Node) {
	n.T.Helper()
	if _, err := n.Admin.CoreV1().Nodes().Get(n.T.Context(), n.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		n.T.Errorf("the Node was registered (error: %v)", err)
	}
}

// awaitRefusals waits until the agent has run into the cut proxy again and again.
func awaitRefusals(n *harness.Node) {
	n.T.Helper()
	before := n.Proxy.Refused.Load()
	expect.Eventually(n.T, "the agent to try the API server", func(context.Context) error {
		if tries := n.Proxy.Refused.Load() - before; tries < 3 {
			return fmt.Errorf("%d tries", tries)
		}
		return nil
	})
}

func TestStartupWaitsForTheAPIServer(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	n.Proxy.Cut()
	n.Launch()
	awaitRefusals(n)
	n.Stop()

	n.Launch()
	awaitRefusals(n)
	n.Proxy.Restore()
	n.AwaitServing()
}

func TestStartupGivesUpAtTheTimeout(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_STARTUP_TIMEOUT=2s")
	n.Proxy.Cut()
	n.RefusesToStart(1, "VKUBELET_STARTUP_TIMEOUT")
}

func TestStartupRegistersNoNodeWithoutItsPort(t *testing.T) {
	t.Parallel()
	port := fmt.Sprint(harness.PortOf(harness.Listen(t)))
	n := harness.NewNode(t, "KUBELET_PORT="+port)
	n.RefusesToStart(1, port, "in use")
	expectNoNode(n)
}

func TestStartupRegistersNoNodeBeforeItsPodsAreKnown(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	user := n.Name + "-without-pods"
	n.Grant(user, rbacv1.PolicyRule{
		Verbs: []string{"*"}, APIGroups: []string{"", "coordination.k8s.io"},
		Resources: []string{"nodes", "nodes/status", "leases", "services", "events"},
	})
	n.ActAs(controlplane.User{Name: user})
	n.Launch()
	n.AwaitLog("pods is forbidden")
	expectNoNode(n)

	n.Grant(user, rbacv1.PolicyRule{Verbs: []string{"*"}, APIGroups: []string{"*"}, Resources: []string{"*"}})
	n.AwaitServing()
}

func TestStateDirRefusesASecondAgent(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.RefusesToStart(1, n.StateDir(), "another")
	n.Run(n.Pod("first-agent-still-works", harness.Idle))
}

func TestStateDirIsPrivate(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	info, err := os.Stat(n.StateDir())
	expect.NoError(t, err)
	want := fs.FileMode(0o700)
	if os.Geteuid() == 0 {
		want = 0o711 // Pods pass through it to their own folders.
	}
	expect.Equal(t, "mode", info.Mode().Perm(), want)
}

func TestStateDirOfANewerOrDamagedFormatIsRefusedAndKept(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Create(n.Pod("kept", "echo precious"))
	n.Await(pod, "finish", harness.Finished)
	n.Stop()
	format := filepath.Join(n.StateDir(), "format")
	original, err := os.ReadFile(format)
	expect.NoError(t, err)

	for content, word := range map[string]string{"999\n": "newer", "\x00garbage": "damaged"} {
		expect.NoError(t, os.WriteFile(format, []byte(content), 0o600))
		n.RefusesToStart(1, n.StateDir(), word)
		after, err := os.ReadFile(format)
		expect.NoError(t, err)
		expect.Equal(t, "the format file", string(after), content)
	}

	expect.NoError(t, os.WriteFile(format, original, 0o600))
	n.Start()
	expect.Equal(t, "logs", n.Logs(pod), "precious\n")
}
