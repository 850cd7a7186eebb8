package hosts

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/stock"
)

// metricsAddress is on each host's own loopback.
const metricsAddress = "127.0.0.1:10255"

// host is a station with an agent, which has a node's credentials.
type host struct {
	*harness.Node
	*station
}

// newHost prepares a host without starting anything on it.
func newHost(t *testing.T, number int, gates string) host {
	t.Helper()
	h := host{station: plugIn(t, number)}
	h.Node = harness.NewNode(t, append(machine.AgentEnv(),
		"VKUBELET_FEATURE_GATES="+gates,
		"VKUBELET_SERVER="+harness.Suite.Cluster.Address,
		"VKUBELET_PLAIN_HTTP_REGISTRIES="+registryAddress,
		"VKUBELET_CLUSTER_DNS=10.96.0.10",
		"VKUBELET_METRICS_ADDR="+metricsAddress,
	)...)
	h.Netns = h.netns
	h.AfterStop = h.reset
	h.configureAddresses()
	return h
}

// configureAddresses tells the agent's next run the station's addresses.
func (h host) configureAddresses() {
	h.Env = append(h.Env, "VKUBELET_NODE_IP="+h.address(ipv4), "VKUBELET_NODE_SECOND_IP="+h.address(ipv6))
}

// boot starts the hosts' agents and their kube-proxies.
func boot(hosts ...host) {
	for _, h := range hosts {
		h.Launch()
	}
	for _, h := range hosts {
		h.AwaitServing()
		h.startKubeProxy()
	}
}

func (h host) startKubeProxy() {
	h.T.Helper()
	config, err := h.Cluster.Config(controlplane.User{Name: "system:kube-proxy"})
	expect.NoError(h.T, err)
	kubeconfig, log := filepath.Join(h.Dir, "kube-proxy.kubeconfig"), filepath.Join(h.Dir, "kube-proxy.log")
	expect.NoError(h.T, controlplane.WriteKubeconfig(kubeconfig, config))
	process, err := child.Start(child.CommandIn(h.netns, kubeProxy, stock.KubeProxyFlags(h.Cluster, kubeconfig, h.Name)...), log)
	expect.NoError(h.T, err)
	h.T.Cleanup(func() {
		process.Kill()
		if h.T.Failed() {
			h.T.Logf("the routes of %s: %q\nits kube-proxy's log:\n%s", h.Name, h.routes(), child.Tail(log, 15))
		}
	})
}

func (h host) reset() {
	if out, err := h.Subcommand("reset").CombinedOutput(); err != nil {
		h.T.Errorf("vkubelet reset: %v\n%s", err, out)
	}
}

// leave ends the agent, which would register again, and deletes its Node.
func (h host) leave() {
	h.T.Helper()
	h.Kill()
	expect.NoError(h.T, h.Admin.CoreV1().Nodes().Delete(h.T.Context(), h.Name, metav1.DeleteOptions{}))
}

// podRoutes are those that the other hosts need.
func (h host) podRoutes() []string {
	h.T.Helper()
	cidrs := h.AwaitNode("have pod CIDRs", func(node *v1.Node) bool { return len(node.Spec.PodCIDRs) == 2 }).Spec.PodCIDRs
	return []string{cidrs[ipv4] + " via " + h.address(ipv4), cidrs[ipv6] + " via " + h.address(ipv6)}
}

// awaitDoctor waits for a report that meets the condition.
func (h host) awaitDoctor(what string, condition func(harness.Outcome) bool) {
	h.T.Helper()
	expect.Eventually(h.T, "the doctor to "+what, func(context.Context) error {
		if report := harness.Execute(h.T, h.Subcommand("doctor")); !condition(report) {
			return fmt.Errorf("it exits with %d:\n%s%s", report.Code, report.Stdout, report.Stderr)
		}
		return nil
	})
}

// passesDoctor expects not even a warning about the gate.
func (h host) passesDoctor(gate string) {
	h.T.Helper()
	h.awaitDoctor("pass", func(report harness.Outcome) bool {
		about := gate + " gate"
		passed := regexp.MustCompile(`(?m)^ok +`+about).FindAllString(report.Stdout, -1)
		return report.Code == 0 && len(passed) > 0 && len(passed) == strings.Count(report.Stdout, about)
	})
}

func manifest(name string) string { return "--filename=../../deploy/kubernetes/" + name }

// grant applies a manifest, and waits until the API server goes by it.
func (h host) grant(name string) {
	h.T.Helper()
	h.Kubectl("apply", "--namespace=", "--warnings-as-errors", manifest(name))
	h.awaitDoctor("find the rights", func(report harness.Outcome) bool {
		return strings.Contains(report.Stdout, "the rights of "+name+" are granted")
	})
}

// sameSet compares in any order.
func sameSet(got []string, wanted ...[]string) error {
	want := slices.Concat(wanted...)
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		return fmt.Errorf("got %q, want %q", got, want)
	}
	return nil
}
