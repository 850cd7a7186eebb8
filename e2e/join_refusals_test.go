package e2e

import (
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestJoinTellsOfASignerThatTheServerDistrusts(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster)
	j.useFile(j.Proxy.Address)
	j.Launch()
	stranger, err := controlplane.NewAuthority("stranger")
	expect.NoError(t, err)
	csr := j.awaitPending("join")
	csr.Status.Certificate, err = stranger.Sign(csr.Spec.Request, time.Hour)
	expect.NoError(t, err)
	_, err = j.cluster.Client.CertificatesV1().CertificateSigningRequests().UpdateStatus(t.Context(), csr, metav1.UpdateOptions{})
	expect.NoError(t, err)
	j.AwaitLog("refuses the certificate that was just signed")

	j.sign("join", time.Hour)
	j.AwaitServing()
}
