package e2e

import (
	"context"
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// awaitExpiry waits until the metric of the client or serving certificate meets the condition.
func awaitExpiry(n *harness.Node, which string, condition func(time.Time) bool) {
	n.T.Helper()
	sample := regexp.MustCompile(`\nvkubelet_certificate_expiry_timestamp_seconds\{certificate="` + which + `"\} (\S+)`)
	expect.Eventually(n.T, "the expiry of the "+which+" certificate", func(context.Context) error {
		_, metrics := askHealth(n, "/metrics")
		found := sample.FindStringSubmatch(metrics)
		if found == nil {
			return fmt.Errorf("no sample matches %s", sample)
		}
		seconds, err := strconv.ParseFloat(found[1], 64)
		if end := time.Unix(int64(seconds), 0); err == nil && !condition(end) {
			return fmt.Errorf("it is %s", end)
		}
		return err
	})
}

func TestJoinedNodeRenewsWithoutARestart(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster, "VKUBELET_METRICS_ADDR=127.0.0.1:0")
	j.bind(renewalsApproved, "--user=system:node:"+j.Name)
	j.useToken()
	j.Launch()
	first := j.sign("join", 40*time.Second)
	j.AwaitServing()

	j.AwaitLog("renewed the node's certificate")
	awaitExpiry(j.Node, "client", func(end time.Time) bool { return end.After(first.NotAfter) })
	j.AwaitSamples("/metrics", `kubelet_certificate_manager_client_ttl_seconds [1-9].*`, `kubelet_certificate_manager_client_expiration_renew_errors 0`)
	outlive(first)
	j.runsAPod("renewed")
	expect.Equal(t, "joins", len(j.requests("join")), 1)
	expect.Equal(t, "renewals", len(j.requests("renew")), 1)
	expect.Lacks(t, "the agent's log", j.AgentLog(), "Unauthorized")

	j.Stop()
	j.forgetToken()
	j.Start()
}

func TestJoinAfreshAfterExpiry(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster)
	j.useToken()
	j.Launch()
	first := j.sign("join", 10*time.Second)
	j.AwaitLog("joined the cluster")
	j.Stop()
	outlive(first)

	j.forgetToken()
	j.Launch()
	j.AwaitLog("the node's certificate expired at")
	j.AwaitLog("kubeadm token create --print-join-command")
	j.Stop()

	t.Log("the token is enough, as the cluster is known")
	j.Env = append(j.Env, "VKUBELET_TOKEN="+j.token)
	j.Launch()
	second := j.sign("join", 20*time.Second)
	j.AwaitServing()

	t.Log("the same happens to a node that runs cut off")
	j.Proxy.Cut()
	outlive(second)
	j.Proxy.Restore()
	j.sign("join", time.Hour)
	j.runsAPod("back")
	j.Stop()
	j.checkSecretsKept()
}

func TestJoinedNodeRenewsItsServingCertificate(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster, "VKUBELET_SERVING_CERT_CSR=true", "VKUBELET_METRICS_ADDR=127.0.0.1:0",
		"VKUBELET_NODE_IP=127.0.0.1", "VKUBELET_NODE_SECOND_IP=::1")
	j.approveJoins()
	j.useToken()
	j.Start()
	j.runsAPod("meanwhile")

	first := j.sign("serving", 5*time.Second)
	expect.NoError(t, first.VerifyHostname(j.Name))
	expect.NoError(t, first.VerifyHostname("127.0.0.1"))
	expect.NoError(t, first.VerifyHostname("::1"))
	awaitServed(j.Node, "the first certificate", first.Equal)
	second := j.sign("serving", time.Hour)
	awaitServed(j.Node, "the second certificate", second.Equal)
	awaitExpiry(j.Node, "serving", second.NotAfter.Equal)
	j.AwaitSamples("/metrics", `kubelet_certificate_manager_server_ttl_seconds 3[3-6]\d\d`, `kubelet_server_expiration_renew_errors 0`)

	j.Stop()
	j.Start()
	awaitServed(j.Node, "the stored certificate", second.Equal)
	expect.Equal(t, "CSRs", len(j.requests("serving")), 2)
}

func TestDeniedServingCertificateIsCounted(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster, "VKUBELET_SERVING_CERT_CSR=true")
	j.approveJoins()
	j.useToken()
	j.Start()
	j.kubectl("certificate", "deny", j.awaitPending("serving").Name)
	expect.Lacks(t, "the metrics", j.AwaitSamples("/metrics", `kubelet_server_expiration_renew_errors [1-9]\d*`), "server_ttl_seconds")
}

func TestSuppliedCertificatesAreReloaded(t *testing.T) {
	t.Parallel()
	n, cluster := harness.NewNode(t), harness.Suite.Cluster
	path := func(name string) string { return filepath.Join(n.Dir, name) }
	write := func(name string, content []byte) { expect.NoError(t, os.WriteFile(path(name), content, 0o600)) }
	issue := func(ca *controlplane.Authority, user controlplane.User) controlplane.KeyPair {
		pair, err := ca.Issue(user, "127.0.0.1")
		expect.NoError(t, err)
		return pair
	}
	named := func(name string) func(*x509.Certificate) bool {
		return func(cert *x509.Certificate) bool { return cert.Subject.CommonName == name }
	}
	first, stranger := issue(cluster.CA, controlplane.User{Name: "first"}), issue(cluster.CA, controlplane.User{Name: "stranger"})
	write("tls.crt", first.Cert)
	write("tls.key", first.Key)
	write("client-ca.crt", cluster.CA.PEM)
	write("node.crt", stranger.Cert)
	write("node.key", stranger.Key)
	config, err := clientcmd.LoadFromFile(n.Kubeconfig())
	expect.NoError(t, err)
	config.AuthInfos[config.CurrentContext] = &api.AuthInfo{ClientCertificate: "node.crt", ClientKey: "node.key"}
	expect.NoError(t, clientcmd.WriteToFile(*config, n.Kubeconfig()))
	n.Env = append(n.Env, "APISERVER_CERT_LOCATION="+path("tls.crt"), "APISERVER_KEY_LOCATION="+path("tls.key"),
		"APISERVER_CA_CERT_LOCATION="+path("client-ca.crt"))

	t.Log("the kubeconfig's pair")
	n.Launch()
	n.AwaitLog("the credentials must be those of system:node:")
	own := issue(cluster.CA, controlplane.Node(n.Name))
	write("node.crt", own.Cert)
	write("node.key", own.Key)
	n.AwaitServing()

	t.Log("the serving pair")
	second := issue(cluster.CA, controlplane.User{Name: "second"})
	write("tls.crt", second.Cert)
	n.AwaitLog("keeping the old certificate")
	awaitServed(n, "the old certificate", named("first"))
	write("tls.key", second.Key)
	awaitServed(n, "the new certificate", named("second"))

	t.Log("the client CA")
	other, err := controlplane.NewAuthority("other")
	expect.NoError(t, err)
	newcomer, admin := n.Anonymous(), issue(other, controlplane.Admin())
	newcomer.CertData, newcomer.KeyData = admin.Cert, admin.Key
	statuses := func() string {
		var all []string
		for _, config := range []*rest.Config{n.As(controlplane.Admin()), newcomer} {
			status, _ := harness.Request(t, config, http.MethodGet, "/pods")
			all = append(all, strconv.Itoa(status))
		}
		return strings.Join(all, " ")
	}
	expect.Equal(t, "statuses for the old and new authority", statuses(), "200 401")
	write("client-ca.crt", other.PEM)
	n.AwaitLog("reloaded the certificate authorities")
	expect.Equal(t, "statuses for the old and new authority", statuses(), "401 200")
}

func TestExpiredCertificateStopsNoPod(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster)
	j.useToken()
	j.Launch()
	first := j.sign("join", 40*time.Second)
	j.AwaitServing()
	pod := j.Run(toleratingPod(j.Node, "steady", "note steady run; "+harness.Idle))
	j.Notes("steady", 1)
	outlive(first)

	t.Log("the pod comes back after a power cut, though the server refuses the node and then its CSR")
	j.CutPower()
	j.Launch()
	denied := j.awaitPending("join").Name
	j.kubectl("certificate", "deny", denied)
	j.AwaitLog("cannot join the cluster; the pods go on")
	j.Notes("steady", 2)

	j.kubectl("delete", "csr", denied)
	j.Stop()
	j.Launch()
	j.sign("join", time.Hour)
	pod = j.Await(pod, "report its restart", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	expect.Equal(t, "restarts", harness.StatusOf(pod, "main").RestartCount, 1)
	expect.Equal(t, "runs", len(j.Notes("steady", 2)), 2)
}
