package e2e

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestJoinWithAToken(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster)
	j.approveJoins()
	j.useToken()
	j.Proxy.Cut()
	j.Launch()
	j.AwaitLog(`for="the cluster to accept this node"`)
	j.Proxy.Restore()
	j.AwaitServing()
	j.runsAPod("joined")
	j.Stop()
	j.checkSecretsKept()

	t.Log("a token that is gone does no harm, and a new address is followed")
	j.kubectl("delete", "secret", "--namespace=kube-system", "bootstrap-token-"+j.token[:6])
	j.Env = append(j.Env, "VKUBELET_SERVER="+j.cluster.Address)
	j.Proxy.Cut()
	j.Start()
	j.Stop()

	t.Log("a mistyped hash is refused, and costs the node nothing")
	j.forgetToken()
	j.Env = append(j.Env, "VKUBELET_CA_CERT_HASH="+strings.Repeat("0", 64))
	j.RefusesToStart(2, "VKUBELET_CA_CERT_HASH", j.cluster.CAHash())

	j.forgetToken()
	j.Start()
	j.runsAPod("restarted")
	expect.Equal(t, "CSRs", len(j.requests("join")), 1)
}

func TestJoinWithAFileAndApprovalByHand(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster)
	file := j.useFile(j.Proxy.Address)
	j.Launch()
	name := j.awaitPending("join").Name
	j.AwaitLog("kubectl certificate approve " + name)
	j.Kill()

	j.kubectl("certificate", "deny", name)
	j.RefusesToStart(1, name+" was denied", "kubectl delete csr "+name)

	j.kubectl("delete", "csr", name)
	j.Launch()
	expect.Equal(t, "the CSR after a restart", j.awaitPending("join").Name, name)
	j.kubectl("certificate", "approve", name)
	j.AwaitServing()
	j.Stop()
	j.checkSecretsKept()

	expect.NoError(t, os.Remove(file))
	j.Start()
	j.runsAPod("restarted")
	expect.Equal(t, "CSRs", len(j.requests("join")), 1)
}

func TestJoinWithAWrongHash(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster)
	j.approveJoins()
	j.useToken()
	j.Env = append(j.Env, "VKUBELET_CA_CERT_HASH="+strings.Repeat("AB", 32))
	j.RefusesToStart(2, "VKUBELET_CA_CERT_HASH", "does not match the authority")
	expect.Equal(t, "CSRs", len(j.requests("join")), 0)
}

func TestJoinAClusterLikeK3s(t *testing.T) {
	t.Parallel()
	cluster, err := controlplane.Start(t.Context(), controlplane.Options{Tools: harness.Suite.Tools, Dir: t.TempDir(), LikeK3s: true})
	expect.NoError(t, err)
	t.Cleanup(cluster.Stop)
	j := newJoiner(t, cluster, "VKUBELET_SERVING_CERT_CSR=true")
	j.approveJoins()
	j.useToken()
	j.Env = append(j.Env, "VKUBELET_SERVER="+cluster.Address)
	j.Launch()
	j.AwaitLog("anonymous access off")
	j.Stop()

	j.forgetToken()
	j.useFile(cluster.Address)
	clientCA := filepath.Join(j.Dir, "client-ca.crt")
	expect.NoError(t, os.WriteFile(clientCA, cluster.CA.PEM, 0o600))
	j.Env = append(j.Env, "APISERVER_CA_CERT_LOCATION="+clientCA)
	j.Launch()
	expect.Eventually(t, "the Node", func(ctx context.Context) error { return j.CheckReady(ctx, cluster.Client) })

	j.kubectl("create", "namespace", j.Name)
	expect.Eventually(t, "the namespace", func(ctx context.Context) error { return cluster.CheckNamespace(ctx, j.Name) })
	_, err = cluster.Client.CoreV1().Pods(j.Name).Create(t.Context(), j.Pod("web", "echo hello; sleep 3600 & wait"), metav1.CreateOptions{})
	expect.NoError(t, err)
	defer j.kubectl("delete", "pod", "web", "--grace-period=1")
	j.kubectl("wait", "--for=condition=Ready", "--timeout="+expect.Patience.String(), "pod/web")
	unverified := harness.Execute(t, j.Command("--kubeconfig="+cluster.Kubeconfig, "logs", "web"))
	expect.Contains(t, "logs before the approval", unverified.Stderr, "x509")

	name := j.awaitPending("serving").Name
	j.AwaitLog("kubectl certificate approve " + name)
	j.kubectl("certificate", "approve", name)
	j.AwaitLog("got a serving certificate")
	expect.Contains(t, "exec", j.kubectl("exec", "web", "--", "echo", "inside"), "inside")
	expect.Contains(t, "logs", j.kubectl("logs", "web"), "hello")
}
