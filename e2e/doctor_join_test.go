package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"path/filepath"
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/client-go/util/keyutil"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestDoctorNamesWhatHoldsUpAJoin(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster)
	bootstrap := "VKUBELET_BOOTSTRAP_KUBECONFIG=" + j.useFile(j.Proxy.Address)
	runDoctor(j.Node, "KUBECONFIG="+j.cluster.Kubeconfig).has("FAIL configuration", "fix: unset KUBECONFIG")

	j.Launch()
	name := j.awaitPending("join").Name
	runDoctor(j.Node).has("FAIL joining", "fix: kubectl certificate approve "+name)
	j.Stop()
	j.kubectl("certificate", "deny", name)
	runDoctor(j.Node).has("FAIL joining", "was denied", "kubectl delete csr "+name)
	j.kubectl("delete", "csr", name)
	runDoctor(j.Node).has("ok joining")

	t.Log("the settings are put right under an agent that still has the wrong ones")
	j.forgetToken()
	j.useToken()
	j.Env = append(j.Env, "VKUBELET_TOKEN=zzzzzz.0123456789abcdef")
	j.Launch()
	j.AwaitLog("unknown or has expired")
	j.forgetToken()
	runDoctor(j.Node, bootstrap).has("FAIL joining", "fix: restart the agent")
}

func TestDoctorOnJoining(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_PROVIDER=mock", "KUBECONFIG=")
	joiner := controlplane.User{Name: n.Name + "-joiner"}
	n.ActAs(joiner)
	bootstrap := "VKUBELET_BOOTSTRAP_KUBECONFIG=" + n.Kubeconfig()

	const token = "abcdef.0123456789abcdef"
	r := runDoctor(n, "VKUBELET_SERVER="+n.Proxy.Address, "VKUBELET_TOKEN="+token, "VKUBELET_CA_CERT_HASH=sha256:"+strings.Repeat("0", 64))
	r.has("ok API server")
	r.has("FAIL joining")
	expect.Lacks(t, "the report", r.text, token)

	runDoctor(n, bootstrap).has("FAIL joining", "may not create", "system:node-bootstrapper")
	n.Grant(joiner.Name, rbacv1.PolicyRule{
		Verbs: []string{"create", "get", "list", "watch"}, APIGroups: []string{"certificates.k8s.io"}, Resources: []string{"certificatesigningrequests"},
	})
	r = runDoctor(n, bootstrap).healthy()
	r.has("ok joining")
	r.has("skip Node", "join first")
	expect.Equal(t, "the state directory exists", exists(n.StateDir()), false)
	expect.Lacks(t, "the CSRs", n.Kubectl("get", "csr"), joiner.Name)

	n.Env = append(n.Env, bootstrap)
	n.Launch()
	n.AwaitLog("kubectl certificate approve")
	runDoctor(n).has("FAIL joining", "waits for approval", "kubectl certificate approve")
	n.Stop()

	joined := filepath.Join(n.StateDir(), "pki", "node.kubeconfig")
	config, err := harness.Suite.Cluster.Config(joiner)
	expect.NoError(t, err)
	config.CertData, config.KeyData = expiredPair(t, controlplane.Node(n.Name).Name)
	expect.NoError(t, controlplane.WriteKubeconfig(joined, config))
	r = runDoctor(n).healthy()
	r.has("warn expiry", "expired")
	r.has("ok joining")
	runDoctor(n, "VKUBELET_BOOTSTRAP_KUBECONFIG=").has("FAIL expiry", "expired", "kubeadm token create")
}

func expiredPair(t *testing.T, user string) (cert, key []byte) {
	t.Helper()
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	expect.NoError(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: user}, NotAfter: time.Now().Add(-time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	expect.NoError(t, err)
	key, err = keyutil.MarshalPrivateKeyToPEM(private)
	expect.NoError(t, err)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), key
}
