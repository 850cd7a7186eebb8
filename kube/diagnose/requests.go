package diagnose

import (
	"context"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
)

const checkCSR Check = "CSR"

// WaitingRequest reports the node's newest CSR for a signer, unless that has its
// certificate. Only one that who made counts, as anyone can choose a CSR's name.
func (c *Cluster) WaitingRequest(ctx context.Context, who Identity, nodeName, signer string) []Finding {
	list, err := c.client.CertificatesV1().CertificateSigningRequests().List(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector("spec.signerName", signer).String(),
	})
	if err != nil {
		return []Finding{checkCSR.Skip("cannot list them: %v", err).Run("kubectl get csr")}
	}
	var newest *certificatesv1.CertificateSigningRequest
	for i, csr := range list.Items {
		// The agent names them <node>-<purpose>-<digest of the key>.
		rest, named := strings.CutPrefix(csr.Name, nodeName+"-")
		ours := named && strings.Count(rest, "-") == 1 && csr.Spec.Username == who.Username
		if ours && (newest == nil || newest.CreationTimestamp.Before(&csr.CreationTimestamp)) {
			newest = &list.Items[i]
		}
	}
	if newest == nil || len(newest.Status.Certificate) > 0 {
		return nil
	}
	for _, condition := range newest.Status.Conditions {
		if condition.Type == certificatesv1.CertificateDenied || condition.Type == certificatesv1.CertificateFailed {
			return []Finding{checkCSR.Fail("%s is %s: %s", newest.Name, condition.Type, condition.Message).
				Fix("to let the agent ask again: kubectl delete csr %s", newest.Name)}
		}
	}
	if len(newest.Status.Conditions) > 0 {
		return []Finding{checkCSR.Fail("%s is approved, but nothing has signed it", newest.Name).
			Fix("start kube-controller-manager with --cluster-signing-cert-file and --cluster-signing-key-file")}
	}
	return []Finding{checkCSR.Fail("%s waits for approval", newest.Name).Fix("kubectl certificate approve %s", newest.Name)}
}
