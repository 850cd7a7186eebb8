package doctor

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/join"
)

const (
	checkExpiry checkName = "expiry"

	nodeUserPrefix = "system:node:"
	nodesGroup     = "system:nodes"
	mastersGroup   = "system:masters"
	anonymousUser  = "system:anonymous"
)

// identity is who the API server takes the agent for.
type identity authenticationv1.UserInfo

func (i identity) isNode() bool {
	return strings.HasPrefix(i.Username, nodeUserPrefix) && slices.Contains(i.Groups, nodesGroup)
}

// identify asks who the credentials belong to. The identity is nil if they are
// of no use; renew says how to get others.
func (c *apiServer) identify(ctx context.Context, nodeName, renew string) (*identity, finding) {
	review, err := c.client.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	switch {
	case apierrors.IsUnauthorized(err):
		return nil, checkCredentials.Fail("the API server does not accept them (401): they have expired, or are another cluster's").Fix("%s", renew)
	case apierrors.IsForbidden(err) && strings.Contains(err.Error(), anonymousUser):
		return nil, checkCredentials.Fail("there are none: the API server sees %s", anonymousUser).Fix("%s", renew)
	case apierrors.IsNotFound(err) || apierrors.IsForbidden(err):
		// Before Kubernetes 1.28 the certificate is all that there is to go by.
		var who identity
		if chain := clientChain(c.client.Credentials); len(chain) > 0 {
			who = identity{Username: chain[0].Subject.CommonName, Groups: chain[0].Subject.Organization}
		}
		return &who, checkCredentials.Skip("the API server does not say whose they are: %v", err)
	case err != nil:
		return nil, checkCredentials.Fail("cannot ask whose they are: %v", err).Fix(fixServer)
	}

	who := identity(review.Status.UserInfo)
	switch other := strings.TrimPrefix(who.Username, nodeUserPrefix); {
	case who.isNode() && other != nodeName:
		return nil, checkCredentials.Fail("they are those of node %s, and this is node %s", other, nodeName).
			Fix("set VKUBELET_NODE_NAME=%s, or give the agent the credentials of %s", other, nodeUserPrefix+nodeName)
	case slices.Contains(who.Groups, mastersGroup):
		return &who, checkCredentials.Warn("%s is in %s, so this host can do anything in the cluster", who.Username, mastersGroup).
			Fix("outside a trial, join with VKUBELET_TOKEN, which gives the agent a node's rights only")
	}
	return &who, checkCredentials.OK("%s, in %s", who.Username, strings.Join(who.Groups, ", "))
}

// judgeExpiry says how long the credentials last. The cluster may be nil.
func judgeExpiry(creds *kube.Credentials, cluster *apiServer, renew string) finding {
	if chain := clientChain(creds); len(chain) > 0 {
		return judgeLifetime(checkExpiry, "the client certificate", chain[0].NotBefore, chain[0].NotAfter, renew)
	}
	if cluster == nil {
		return checkExpiry.Skip("there is no certificate, and no token has been tried")
	}
	var claims struct {
		Issued  int64 `json:"iat"`
		Expires int64 `json:"exp"`
	}
	if parts := strings.Split(ptr.Deref(cluster.authorization.Load(), ""), "."); len(parts) == 3 {
		payload, err := base64.RawURLEncoding.DecodeString(parts[1])
		if err == nil && json.Unmarshal(payload, &claims) == nil && claims.Expires > 0 {
			return judgeLifetime(checkExpiry, "the token", time.Unix(claims.Issued, 0), time.Unix(claims.Expires, 0), renew)
		}
	}
	return checkExpiry.Skip("these credentials do not say when they expire")
}

// judgeLifetime warns in the last tenth of a lifetime, by when a renewal is overdue,
// but no sooner than a month before its end.
func judgeLifetime(check checkName, what string, from, until time.Time, renew string) finding {
	switch left := time.Until(until); {
	case left <= 0:
		return check.Fail("%s expired on %s", what, formatDate(until)).Fix("%s", renew)
	case time.Until(from) > notableSkew:
		return check.Fail("%s is not valid before %s", what, formatDate(from)).Fix(fixClock)
	case left < min(until.Sub(from)/10, 30*24*time.Hour):
		return check.Warn("%s expires soon, on %s", what, formatDate(until)).Fix("%s", renew)
	}
	return check.OK("%s is valid until %s", what, formatDate(until))
}

// clientChain is empty if the credentials hold no certificate.
func clientChain(creds *kube.Credentials) (chain []*x509.Certificate) {
	if pair := creds.Certificate(); pair != nil {
		chain, _ = x509.ParseCertificates(bytes.Join(pair.Certificate, nil)) // loading has parsed them
	}
	return chain
}

// verify checks a chain against the authorities in PEM.
func verify(chain []*x509.Certificate, authorities []byte, host string) error {
	opts := x509.VerifyOptions{
		DNSName: host, Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(),
		KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
	}
	opts.Roots.AppendCertsFromPEM(authorities)
	for _, cert := range chain[1:] {
		opts.Intermediates.AddCert(cert)
	}
	_, err := chain[0].Verify(opts)
	return err
}

const checkJoining checkName = "joining"

// renewal says how to get other credentials.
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
func (d *doctor) identify(cluster *apiServer) *identity {
	config := d.config
	return examine(d, checkCredentials, func(ctx context.Context) (*identity, findings) {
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

// judgeAwaitedCredentials is for a node that starts without any, because it has static pods.
func (d *doctor) judgeAwaitedCredentials() finding {
	const writeIt = "to join a cluster, write %s, which the agent waits for"
	none := checkCredentials.Warn("there are none, so the agent runs only its static pods")
	switch c := d.config; {
	case c.BootstrapKubeconfig != "":
		return none.Fix(writeIt, c.BootstrapKubeconfig)
	case c.Loader.Given("KUBECONFIG"):
		return none.Fix(writeIt, strings.Join(c.Kubeconfig, " or "))
	}
	return none.Fix("to join a cluster, set VKUBELET_SERVER, VKUBELET_TOKEN and VKUBELET_CA_CERT_HASH, and restart the agent")
}

// checkFirstJoin is for a node that has no certificate.
func (d *doctor) checkFirstJoin() {
	left := []checkName{checkServer, checkJoining}
	if d.skipIfWrong([]string{"VKUBELET_TOKEN", "VKUBELET_CA_CERT_HASH", "VKUBELET_BOOTSTRAP_KUBECONFIG", "VKUBELET_NODE_NAME", "VKUBELET_STATE_DIR"}, left...) {
		return
	}
	cluster := examine(d, checkServer, func(ctx context.Context) (*apiServer, findings) {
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
	d.run(checkJoining, func(ctx context.Context) findings { return findings{d.judgeJoining(ctx)} })
}

// firstContact returns the credentials for a first connection. They hold a secret only if the server can be verified.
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
	case errors.Is(err, join.ErrPending) && !d.agentRuns(): // no agent is waiting for that CSR
	case err != nil:
		return checkJoining.FailWith(err, d.renewal())
	case d.agentRuns():
		return checkJoining.Fail("the bootstrap credentials work, but the running agent has no valid certificate").
			Fix("restart the agent if its settings have changed; otherwise `systemctl status " + programName + "` and its log say what it waits for")
	}
	return checkJoining.OK("the server is trusted, and the bootstrap credentials may ask for a certificate, as the agent will when it starts")
}

const checkCSR checkName = "CSR"

// judgeCSR reports the node's newest CSR for a signer, unless that has its
// certificate. Only one that the agent's user made counts, as anyone can choose a CSR's name.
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
