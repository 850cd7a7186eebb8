package e2e

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	mayAsk           = "system:node-bootstrapper"
	joinsApproved    = "system:certificates.k8s.io:certificatesigningrequests:nodeclient"
	renewalsApproved = "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient"
)

// joiner is a node with no kubeconfig, and a token whose CSRs nobody approves yet.
type joiner struct {
	*harness.Node
	cluster *controlplane.ControlPlane
	token   string
}

func newJoiner(t *testing.T, cluster *controlplane.ControlPlane, env ...string) *joiner {
	t.Helper()
	j := &joiner{Node: harness.NewNode(t, append(env, "KUBECONFIG=")...), cluster: cluster}
	var err error
	j.token, err = cluster.NewToken(t.Context(), j.group())
	expect.NoError(t, err)
	j.bind(mayAsk, "--group="+j.group())
	return j
}

func (j *joiner) group() string { return "system:bootstrappers:" + j.Name }

func (j *joiner) kubectl(args ...string) string {
	j.T.Helper()
	return j.Kubectl(append([]string{"--kubeconfig=" + j.cluster.Kubeconfig}, args...)...)
}

func (j *joiner) bind(role, subject string) {
	j.T.Helper()
	j.kubectl("create", "clusterrolebinding", j.Name+":"+role, "--clusterrole="+role, subject)
}

func (j *joiner) approveJoins() { j.bind(joinsApproved, "--group="+j.group()) }

func (j *joiner) useToken() {
	j.T.Helper()
	expect.NoError(j.T, j.cluster.PublishClusterInfo(j.T.Context()))
	j.Env = append(j.Env, "VKUBELET_SERVER="+j.Proxy.Address, "VKUBELET_TOKEN="+j.token, "VKUBELET_CA_CERT_HASH="+j.cluster.CAHash())
}

func (j *joiner) useFile(server string) (path string) {
	j.T.Helper()
	path = filepath.Join(j.Dir, "bootstrap.kubeconfig")
	expect.NoError(j.T, controlplane.WriteKubeconfig(path, &rest.Config{
		Host: "https://" + server, BearerToken: j.token, TLSClientConfig: rest.TLSClientConfig{CAData: j.cluster.ServerCA.PEM},
	}))
	j.Env = append(j.Env, "VKUBELET_BOOTSTRAP_KUBECONFIG="+path)
	return path
}

func (j *joiner) forgetToken() {
	j.Env = append(j.Env, "VKUBELET_SERVER=", "VKUBELET_TOKEN=", "VKUBELET_CA_CERT_HASH=", "VKUBELET_BOOTSTRAP_KUBECONFIG=")
}

// requests lists the node's CSRs for one purpose: join, renew or serving.
func (j *joiner) requests(purpose string) (own []certificatesv1.CertificateSigningRequest) {
	j.T.Helper()
	all, err := j.cluster.Client.CertificatesV1().CertificateSigningRequests().List(j.T.Context(), metav1.ListOptions{})
	expect.NoError(j.T, err)
	for _, csr := range all.Items {
		if strings.HasPrefix(csr.Name, j.Name+"-"+purpose+"-") {
			own = append(own, csr)
		}
	}
	return own
}

func (j *joiner) awaitPending(purpose string) (pending *certificatesv1.CertificateSigningRequest) {
	j.T.Helper()
	expect.Eventually(j.T, "a pending CSR to "+purpose, func(context.Context) error {
		for _, csr := range j.requests(purpose) {
			if len(csr.Status.Certificate) == 0 && len(csr.Status.Conditions) == 0 {
				pending = &csr
				return nil
			}
		}
		return errors.New("there is none")
	})
	return pending
}

// sign answers the next CSR in the controller manager's place.
func (j *joiner) sign(purpose string, lifetime time.Duration) *x509.Certificate {
	j.T.Helper()
	csr := j.awaitPending(purpose)
	var err error
	csr.Status.Certificate, err = j.cluster.CA.Sign(csr.Spec.Request, lifetime)
	expect.NoError(j.T, err)
	_, err = j.cluster.Client.CertificatesV1().CertificateSigningRequests().UpdateStatus(j.T.Context(), csr, metav1.UpdateOptions{})
	expect.NoError(j.T, err)
	certs, err := certutil.ParseCertsPEM(csr.Status.Certificate)
	expect.NoError(j.T, err)
	return certs[0]
}

// outlive returns once the API server refuses the certificate.
func outlive(cert *x509.Certificate) { <-time.After(time.Until(cert.NotAfter.Add(time.Second))) }

func (j *joiner) runsAPod(name string) {
	j.T.Helper()
	expect.Contains(j.T, "the pod's output", j.Output(j.Pod(name, "echo hello")), "hello")
}

func (j *joiner) checkSecretsKept() {
	j.T.Helper()
	_, secret, _ := strings.Cut(j.token, ".")
	expect.Lacks(j.T, "the agent's log", j.AgentLog(), secret, "PRIVATE KEY")
	var private int
	expect.NoError(j.T, filepath.WalkDir(j.StateDir(), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		content, err := os.ReadFile(path)
		expect.Lacks(j.T, path, string(content), secret)
		if info, err := entry.Info(); err == nil && filepath.Base(filepath.Dir(path)) == "pki" {
			private++
			expect.Equal(j.T, "the mode of "+path, info.Mode(), 0o600)
		}
		return err
	}))
	if private == 0 {
		j.T.Error("the state directory holds no keys")
	}
}

// awaitServed waits until the kubelet API shows a certificate that meets the condition.
func awaitServed(n *harness.Node, what string, condition func(*x509.Certificate) bool) {
	n.T.Helper()
	address := strings.TrimPrefix(n.Anonymous().Host, "https://")
	expect.Eventually(n.T, "the kubelet API to show "+what, func(ctx context.Context) error {
		conn, err := (&tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true}}).DialContext(ctx, "tcp", address)
		if err != nil {
			return err
		}
		defer conn.Close()
		if cert := conn.(*tls.Conn).ConnectionState().PeerCertificates[0]; !condition(cert) {
			return fmt.Errorf("it shows %s by %s", cert.Subject, cert.Issuer)
		}
		return nil
	})
}
