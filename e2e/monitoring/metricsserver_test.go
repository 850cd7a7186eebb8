package monitoring

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/metricsserver"
)

// startAggregatingCluster returns a control plane that can pass requests on to another API server.
func startAggregatingCluster(t *testing.T) *controlplane.ControlPlane {
	t.Helper()
	dir := t.TempDir()
	flags, err := metricsserver.APIServerFlags(dir)
	expect.NoError(t, err)
	cluster, err := controlplane.Start(t.Context(), controlplane.Options{
		Tools: harness.Suite.Tools, Dir: filepath.Join(dir, "cluster"), APIServerFlags: flags,
	})
	expect.NoError(t, err)
	t.Cleanup(cluster.Stop)
	return cluster
}

// servingPair returns the files of a certificate that the cluster's CA vouches for.
func servingPair(t *testing.T, cluster *controlplane.ControlPlane, host string) (cert, key string) {
	t.Helper()
	pair, err := cluster.CA.Issue(controlplane.User{Name: host}, host)
	expect.NoError(t, err)
	dir := t.TempDir()
	return write(t, dir, "tls.crt", pair.Cert), write(t, dir, "tls.key", pair.Key)
}

func TestKubectlTopShowsTheNodeAndItsPods(t *testing.T) {
	cluster := startAggregatingCluster(t)
	cert, key := servingPair(t, cluster, "127.0.0.1")
	n := harness.NewNodeIn(t, cluster, "APISERVER_CERT_LOCATION="+cert, "APISERVER_KEY_LOCATION="+key)
	n.Start()
	const held = 32 << 20
	n.Run(n.Pod("idle", harness.Idle))
	n.Run(n.Pod("busy", fmt.Sprintf(`ballast=$(head -c %d /dev/zero | tr '\0' x); note full yes; while :; do :; done`, held)))
	n.Notes("full", 1)
	metricsserver.Start(n, programs.MetricsServer)

	node, busy, idle := metricsserver.Top(n, "node", n.Name), metricsserver.Top(n, "pod", "busy"), metricsserver.Top(n, "pod", "idle")
	expect.Equal(t, "the busy pod uses more CPU than the idle one", busy.MilliCPU > idle.MilliCPU, true)
	expect.Equal(t, "the busy pod shows the memory that it holds", busy.Memory >= held, true)
	expect.Equal(t, "the idle pod shows less", idle.Memory < held, true)
	expect.Equal(t, "the node uses CPU", node.MilliCPU > 0, true)
	expect.Equal(t, "the node uses more memory than its pod", node.Memory > busy.Memory, true)
}
