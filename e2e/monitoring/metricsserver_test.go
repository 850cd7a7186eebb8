package monitoring

import (
	"context"
	"encoding/base64"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// Endpoints may not hold a loopback address, but an ExternalName may lead to one.
// The rights are those that metrics-server usually has: no nodes/proxy.
const metricsServerObjects = `
apiVersion: v1
kind: Service
metadata: {name: metrics-server}
spec: {type: ExternalName, externalName: localhost}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec:
  group: metrics.k8s.io
  version: v1beta1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {name: metrics-server, namespace: %[1]s, port: %[2]d}
  caBundle: %[3]s
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: metrics-server}
rules:
- {apiGroups: [""], resources: [nodes/metrics], verbs: [get]}
- {apiGroups: [""], resources: [nodes, pods, configmaps], verbs: [get, list, watch]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: metrics-server}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: metrics-server}
subjects: [{kind: ServiceAccount, name: default, namespace: %[1]s}]
`

// startAggregatingCluster returns a control plane that can pass requests on to another API server.
func startAggregatingCluster(t *testing.T) *controlplane.ControlPlane {
	t.Helper()
	dir := t.TempDir()
	ca, err := controlplane.NewAuthority("front-proxy-ca")
	expect.NoError(t, err)
	proxy, err := ca.Issue(controlplane.User{Name: "front-proxy"})
	expect.NoError(t, err)
	cluster, err := controlplane.Start(t.Context(), controlplane.Options{
		Tools: harness.Suite.Tools, Dir: filepath.Join(dir, "cluster"),
		APIServerFlags: []string{
			"--requestheader-client-ca-file=" + write(t, dir, "ca.crt", ca.PEM),
			"--proxy-client-cert-file=" + write(t, dir, "proxy.crt", proxy.Cert),
			"--proxy-client-key-file=" + write(t, dir, "proxy.key", proxy.Key),
			"--requestheader-allowed-names=front-proxy",
			"--requestheader-username-headers=X-Remote-User",
			"--requestheader-group-headers=X-Remote-Group",
			"--requestheader-extra-headers-prefix=X-Remote-Extra-",
		},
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

// startMetricsServer runs it with a service account's token, and with TLS verified.
func startMetricsServer(n *harness.Node) {
	t, cluster := n.T, n.Cluster
	t.Helper()
	dir, port, ca := t.TempDir(), freePort(t), base64.StdEncoding.EncodeToString(cluster.CA.PEM)
	n.Kubectl("apply", "--filename="+write(t, dir, "objects.yaml", fmt.Appendf(nil, metricsServerObjects, n.Name, port, ca)))
	kubeconfig := write(t, dir, "kubeconfig", fmt.Appendf(nil, `
clusters: [{name: local, cluster: {server: "https://%s", certificate-authority-data: %s}}]
users: [{name: local, user: {token: %s}}]
contexts: [{name: local, context: {cluster: local, user: local}}]
current-context: local
`, cluster.Address, ca, strings.TrimSpace(n.Kubectl("create", "token", "default"))))

	cert, key := servingPair(t, cluster, "metrics-server."+n.Name+".svc")
	background(t, dir, programs.MetricsServer,
		"--kubeconfig="+kubeconfig, "--authentication-kubeconfig="+kubeconfig, "--authorization-kubeconfig="+kubeconfig,
		"--bind-address=127.0.0.1", fmt.Sprint("--secure-port=", port), "--tls-cert-file="+cert, "--tls-private-key-file="+key,
		"--kubelet-preferred-address-types=InternalIP", "--kubelet-use-node-status-port",
		"--metric-resolution=10s", "--kubelet-request-timeout=8s")
}

type usage struct{ milliCPU, memory int64 }

// top waits until kubectl top has figures for the node or the pod.
func top(n *harness.Node, kind, name string) usage {
	n.T.Helper()
	var row string
	expect.Eventually(n.T, "kubectl top "+kind+" "+name, func(context.Context) error {
		result := harness.Execute(n.T, n.Command("top", kind, name, "--no-headers"))
		if row = result.Stdout; result.Code != 0 {
			return fmt.Errorf("it says %q", result.Stderr)
		}
		return nil
	})
	n.T.Log(strings.TrimSpace(row))
	columns := strings.Fields(row)
	memoryColumn := 2
	if kind == "node" {
		memoryColumn = 3 // A percentage follows each figure.
	}
	cpu, memory := resource.MustParse(columns[1]), resource.MustParse(columns[memoryColumn])
	return usage{cpu.MilliValue(), memory.Value()}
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
	startMetricsServer(n)

	node, busy, idle := top(n, "node", n.Name), top(n, "pod", "busy"), top(n, "pod", "idle")
	expect.Equal(t, "the busy pod uses more CPU than the idle one", busy.milliCPU > idle.milliCPU, true)
	expect.Equal(t, "the busy pod shows the memory that it holds", busy.memory >= held, true)
	expect.Equal(t, "the idle pod shows less", idle.memory < held, true)
	expect.Equal(t, "the node uses CPU", node.milliCPU > 0, true)
	expect.Equal(t, "the node uses more memory than its pod", node.memory > busy.memory, true)
}
