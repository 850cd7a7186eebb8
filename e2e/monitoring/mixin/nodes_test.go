package mixin

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/monitoring"
	"github.com/vkubelet/vkubelet/e2e/stock"
)

func startContainerNode(t *testing.T) *harness.Node {
	t.Helper()
	n := harness.NewNode(t, machine.AgentEnv()...)
	// The kubelet removes the logs of pods that are not its own.
	n.Env = append(n.Env, "VKUBELET_POD_LOG_DIR="+filepath.Join(n.Dir, "log", "pods"))
	n.AfterStop = func() { harness.Succeed(t, n.Subcommand("reset")) }
	n.Start()
	return n
}

// startKubelet returns a node whose agent is never started, as a kubelet has its name. That ends with the machine.
func startKubelet(t *testing.T) *harness.Node {
	t.Helper()
	n := harness.NewNode(t)
	dir, err := os.MkdirTemp("", "stock")
	expect.NoError(t, err)
	kubelet, err := stock.Node{
		Programs: suite.stock, Name: n.Name, Dir: dir, Runtime: "crun", PauseImage: suite.busybox, Launch: stock.LogTo(dir),
	}.Start(t.Context(), n.Cluster)
	expect.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the end of the kubelet's log:\n%s", child.Tail(filepath.Join(dir, "kubelet.log"), 20))
		}
		expect.Eventually(t, "the kubelet's pods to go", func(ctx context.Context) error { return n.DeletePods(ctx, n.Admin) })
		kubelet.Kill()
	})
	expect.Eventually(t, "the kubelet", func(ctx context.Context) error { return stock.CheckSchedulable(ctx, n.Admin, n.Name) })
	return n
}

// scrapeJob has the settings that the chart's ServiceMonitor and the operator give each path.
const scrapeJob = `
- job_name: %[1]s%[2]s
  scheme: https
  metrics_path: %[2]s
  honor_labels: true
  tls_config: {insecure_skip_verify: true}
  authorization: {credentials: %[3]s}
  static_configs: [{targets: ["%[4]s:%[5]d"], labels: {job: kubelet, node: %[1]s, namespace: kube-system}}]
  relabel_configs: [{source_labels: [__metrics_path__], target_label: metrics_path}]`

// startPrometheus scrapes with the token of a service account that may read nodes/metrics, and nothing else.
func startPrometheus(t *testing.T, nodes ...*harness.Node) monitoring.Prometheus {
	t.Helper()
	home := nodes[0]
	accounts := home.Admin.CoreV1().ServiceAccounts(home.Name)
	account, err := accounts.Create(t.Context(), &v1.ServiceAccount{ObjectMeta: harness.Named("prometheus")}, metav1.CreateOptions{})
	expect.NoError(t, err)
	home.Grant("system:serviceaccount:"+home.Name+":"+account.Name,
		rbacv1.PolicyRule{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{"nodes/metrics"}})
	token, err := accounts.CreateToken(t.Context(), account.Name, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	expect.NoError(t, err)

	var config strings.Builder
	config.WriteString("global: {scrape_interval: 5s, scrape_timeout: 5s}\nscrape_configs:")
	for _, n := range nodes {
		for _, path := range []string{"/metrics", "/metrics/cadvisor", "/metrics/probes"} {
			fmt.Fprintf(&config, scrapeJob, n.Name, path, token.Status.Token, machine.IP, n.Object().Status.DaemonEndpoints.KubeletEndpoint.Port)
		}
	}
	return monitoring.StartPrometheus(t, suite.monitoring.Prometheus, config.String())
}
