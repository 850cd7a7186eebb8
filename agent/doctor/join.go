package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/join"
)

const checkJoining checkName = "joining"

// renewal says how to come by other credentials.
func (d *doctor) renewal() string {
	switch {
	case d.config.Joining == nil:
		return "put this node's credentials in KUBECONFIG, or unset that and join with VKUBELET_TOKEN"
	case d.config.BootstrapKubeconfig != "":
		return "put a valid token in " + string(d.config.BootstrapKubeconfig) + " and restart the agent, which then joins afresh"
	}
	return "set VKUBELET_TOKEN to a token from `kubeadm token create` and restart the agent, which then joins afresh"
}

// identify returns nil if the credentials are of no use.
func (d *doctor) identify(ctx context.Context, cluster *apiServer) *identity {
	config := d.config
	return examine(ctx, d, checkCredentials, func(ctx context.Context) (*identity, findings) {
		who, whose := cluster.identify(ctx, config.NodeName, d.renewal())
		found := findings{whose, judgeExpiry(config.Credentials, cluster, d.renewal())}
		if who != nil || config.Joining == nil || !config.Joining.CanJoin() {
			return who, found
		}
		joining := d.judgeJoining(ctx)
		if joining.Level == levelOK {
			// The agent will replace them by itself.
			for i := range found {
				if found[i].Level == levelFail {
					found[i].Level, found[i].Advice = levelWarn, nil
				}
			}
		}
		return nil, append(found, joining)
	})
}

// checkFirstJoin is for a node that has no certificate.
func (d *doctor) checkFirstJoin(ctx context.Context) {
	left := []checkName{checkServer, checkJoining}
	if d.skipIfWrong([]string{"VKUBELET_TOKEN", "VKUBELET_CA_CERT_HASH", "VKUBELET_BOOTSTRAP_KUBECONFIG", "VKUBELET_NODE_NAME", "VKUBELET_STATE_DIR"}, left...) {
		return
	}
	cluster := examine(ctx, d, checkServer, func(ctx context.Context) (*apiServer, findings) {
		creds, err := d.firstContact()
		if err != nil {
			return nil, findings{checkServer.Fail("%v", err).Fix("set VKUBELET_SERVER to the API server's address")}
		}
		cluster, found := connect(ctx, creds, d.clientOptions())
		// With a token, whether to trust the server is a part of joining.
		return cluster, slices.DeleteFunc(found, func(f finding) bool { return creds.Unverified && f.Check == checkTLS })
	})
	if cluster == nil {
		d.skip("the API server has to be reached first", checkJoining)
		return
	}
	d.run(ctx, checkJoining, func(ctx context.Context) findings { return findings{d.judgeJoining(ctx)} })
}

// firstContact has no secret in it unless it can verify the server.
func (d *doctor) firstContact() (*kube.Credentials, error) {
	c := d.config
	if c.BootstrapKubeconfig != "" {
		return kube.LoadCredentials([]string{string(c.BootstrapKubeconfig)}, string(c.Server))
	}
	return kube.Cluster{Server: string(c.Server), Unverified: true}.WithToken("")
}

func (d *doctor) judgeJoining(ctx context.Context) finding {
	err := d.config.Joining.Check(ctx, d.clientOptions())
	switch wrong, misset := errors.AsType[*join.SettingError](err); {
	case misset:
		return checkJoining.FailWith(fmt.Errorf("%s: %w", wrong.Variable, wrong.Err), "correct that variable")
	case errors.Is(err, join.ErrPending) && !d.agentRuns(): // it holds nobody up
	case err != nil:
		return checkJoining.FailWith(err, d.renewal())
	case d.agentRuns():
		return checkJoining.Fail("the bootstrap credentials work, but the running agent has no valid certificate").
			Fix("restart the agent if its settings have changed; otherwise `systemctl status vkubelet` and its log say what it waits for")
	}
	return checkJoining.OK("the server is trusted, and the bootstrap credentials may ask for a certificate, as the agent will when it starts")
}

const checkCSR checkName = "CSR"

// judgeCSR reports the node's newest CSR for a signer, unless that has its
// certificate. Only one that who made counts, as anyone can choose a CSR's name.
func (c *apiServer) judgeCSR(ctx context.Context, who identity, nodeName, signer string) findings {
	list, err := c.client.CertificatesV1().CertificateSigningRequests().List(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector("spec.signerName", signer).String(),
	})
	if err != nil {
		return findings{checkCSR.Skip("cannot list them: %v", err).Run("kubectl get csr")}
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
			return findings{checkCSR.Fail("%s is %s: %s", newest.Name, condition.Type, condition.Message).
				Fix("to let the agent ask again: kubectl delete csr %s", newest.Name)}
		}
	}
	if len(newest.Status.Conditions) > 0 {
		return findings{checkCSR.Fail("%s is approved, but nothing has signed it", newest.Name).
			Fix("start kube-controller-manager with --cluster-signing-cert-file and --cluster-signing-key-file")}
	}
	return findings{checkCSR.Fail("%s waits for approval", newest.Name).Fix("kubectl certificate approve %s", newest.Name)}
}
