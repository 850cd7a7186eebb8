// Package metricsserver runs a real metrics-server beside a control plane, for kubectl top.
package metricsserver

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// Endpoints may not hold a loopback address, but an ExternalName may lead to one.
// The rights are those that metrics-server usually has: no nodes/proxy.
const objects = `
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

const kubeconfig = `
clusters: [{name: local, cluster: {server: "https://%s", certificate-authority-data: %s}}]
users: [{name: local, user: {token: %s}}]
contexts: [{name: local, context: {cluster: local, user: local}}]
current-context: local
`

// APIServerFlags let an API server pass requests on to metrics-server. Their files go in dir.
func APIServerFlags(dir string) ([]string, error) {
	ca, err := controlplane.NewAuthority("front-proxy-ca")
	if err != nil {
		return nil, err
	}
	proxy, err := ca.Issue(controlplane.User{Name: "front-proxy"})
	if err != nil {
		return nil, err
	}
	return []string{
		"--requestheader-client-ca-file=" + filepath.Join(dir, "proxy-ca.crt"),
		"--proxy-client-cert-file=" + filepath.Join(dir, "proxy.crt"),
		"--proxy-client-key-file=" + filepath.Join(dir, "proxy.key"),
		"--requestheader-allowed-names=front-proxy",
		"--requestheader-username-headers=X-Remote-User",
		"--requestheader-group-headers=X-Remote-Group",
		"--requestheader-extra-headers-prefix=X-Remote-Extra-",
	}, writeFiles(dir, map[string][]byte{"proxy-ca.crt": ca.PEM, "proxy.crt": proxy.Cert, "proxy.key": proxy.Key})
}

// Start runs the program for the node's cluster until the test ends, with a service account's token, and with TLS verified.
func Start(n *harness.Node, program string) {
	t, cluster := n.T, n.Cluster
	t.Helper()
	free := harness.Listen(t)
	expect.NoError(t, free.Close())
	dir, port, ca := t.TempDir(), harness.PortOf(free), base64.StdEncoding.EncodeToString(cluster.CA.PEM)
	host := "metrics-server." + n.Name + ".svc"
	serving, err := cluster.CA.Issue(controlplane.User{Name: host}, host)
	expect.NoError(t, err)
	expect.NoError(t, writeFiles(dir, map[string][]byte{
		"objects.yaml": fmt.Appendf(nil, objects, n.Name, port, ca),
		"kubeconfig":   fmt.Appendf(nil, kubeconfig, cluster.Address, ca, strings.TrimSpace(n.Kubectl("create", "token", "default"))),
		"tls.crt":      serving.Cert, "tls.key": serving.Key,
	}))
	n.Kubectl("apply", "--filename="+filepath.Join(dir, "objects.yaml"))

	cmd := exec.Command(program,
		"--kubeconfig=kubeconfig", "--authentication-kubeconfig=kubeconfig", "--authorization-kubeconfig=kubeconfig",
		"--bind-address=127.0.0.1", fmt.Sprint("--secure-port=", port), "--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key",
		"--kubelet-preferred-address-types=InternalIP", "--kubelet-use-node-status-port",
		"--metric-resolution=10s", "--kubelet-request-timeout=8s")
	cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir}
	log := filepath.Join(dir, "metrics-server.log")
	process, err := child.Start(cmd, log)
	expect.NoError(t, err)
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() {
			t.Logf("the end of %s:\n%s", log, child.Tail(log, 20))
		}
	})
}

func writeFiles(dir string, files map[string][]byte) (err error) {
	for name, content := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	return err
}

// Usage is a row of kubectl top. Memory is in bytes.
type Usage struct{ MilliCPU, Memory int64 }

// Top waits until kubectl top has figures for the node or the pod.
func Top(n *harness.Node, kind, name string) Usage {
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
	return Usage{cpu.MilliValue(), memory.Value()}
}
