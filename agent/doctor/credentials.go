package doctor

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"slices"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube"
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
// of no use; renew says how to come by others.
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
