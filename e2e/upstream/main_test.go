// Package upstream drives a virtual-kubelet provider behind the adapter, with
// virtual-kubelet's own end-to-end suite and with tests of what that leaves out. Each
// agent has the rights of its node only.
//
// Run it with `make test-upstream`. It needs root for a network namespace, because the API
// server's node proxy serves no loopback address.
package upstream

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	vke2e "github.com/virtual-kubelet/virtual-kubelet/test/e2e"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

// The settings of the shell provider.
const polled, dropsUID = "SHELL_POLLED=1", "SHELL_DROPS_UID=1"

func TestMain(m *testing.M) {
	if why := isolate.Possible(); why != nil {
		os.Exit(tools.SkipTests("the adapter's end-to-end tests", why))
	}
	if _, err := tools.Install(context.Background(), "../tools", os.Stderr); err != nil {
		fmt.Fprintln(os.Stderr, "e2e:", err)
		os.Exit(1)
	}
	os.Exit(machine.Run(func(*registry.Registry) int { return harness.Main(m, harness.Options{Module: ".."}) }))
}

func startNode(t *testing.T, env ...string) *harness.Node {
	t.Helper()
	t.Parallel()
	return harness.StartNode(t, append(env, "VKUBELET_PROVIDER=shell", "VKUBELET_NODE_IP="+machine.IP, "VKUBELET_LISTEN_ADDRESS=0.0.0.0")...)
}

// newPod runs a script. No $ in it is doubled, as a provider gets the command unexpanded.
func newPod(n *harness.Node, name, script string) *v1.Pod {
	pod := n.Pod(name, script)
	command := harness.MainOf(pod).Command
	command[2] = strings.ReplaceAll(command[2], "$$", "$")
	return pod
}

func TestUpstreamSuite(t *testing.T) {
	n := startNode(t)
	vke2e.NewEndToEndTestSuite(vke2e.EndToEndTestSuiteConfig{
		Kubeconfig:   n.Cluster.Kubeconfig,
		Namespace:    n.Name,
		NodeName:     n.Name,
		WatchTimeout: expect.Patience,
		// These two call the node with no credentials. TestStats takes their place.
		ShouldSkipTest: func(name string) bool { return name == "TestGetStatsSummary" || name == "TestGetMetricsResource" },
	}).Run(t)
}
