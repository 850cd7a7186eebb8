package auth

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"sync/atomic"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/apimachinery/pkg/apis/asn1"
	certutil "k8s.io/client-go/util/cert"
)

// credentialIDKey is the user's extra by which an authoriser or an audit log tells certificates apart.
const credentialIDKey = "authentication.kubernetes.io/credential-id"

// ClientCA holds the authorities whose client certificates are accepted. They can be replaced
// while in use. The zero value accepts no certificate.
type ClientCA struct {
	roots atomic.Pointer[x509.CertPool]
}

// NewClientCA takes PEM certificates.
func NewClientCA(bundle []byte) (*ClientCA, error) {
	c := &ClientCA{}
	return c, c.Set(bundle)
}

// Set replaces the authorities, unless it returns an error.
func (c *ClientCA) Set(bundle []byte) error {
	roots, err := certutil.NewPoolFromBytes(bundle)
	if err != nil {
		return fmt.Errorf("reading the client CA: %w", err)
	}
	c.roots.Store(roots)
	return nil
}

// userOf returns nil if c is nil, or the client sent no certificate that names a user. It
// runs for each request, so an open connection outlives neither its certificate nor its CA.
func (c *ClientCA) userOf(connection *tls.ConnectionState) (*authenticationv1.UserInfo, error) {
	// Given no roots, Verify would trust the host's public authorities.
	if c == nil || c.roots.Load() == nil || connection == nil || len(connection.PeerCertificates) == 0 {
		return nil, nil
	}
	leaf := connection.PeerCertificates[0]
	opts := x509.VerifyOptions{Roots: c.roots.Load(), Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	for _, intermediate := range connection.PeerCertificates[1:] {
		opts.Intermediates.AddCert(intermediate)
	}
	if _, err := leaf.Verify(opts); err != nil {
		return nil, fmt.Errorf("verifying the certificate with serial number %d: %w", leaf.SerialNumber, err)
	}
	if leaf.Subject.CommonName == "" {
		return nil, nil
	}
	user := &authenticationv1.UserInfo{
		Username: leaf.Subject.CommonName,
		Groups:   leaf.Subject.Organization,
		Extra:    map[string]authenticationv1.ExtraValue{credentialIDKey: {fmt.Sprintf("X509SHA256=%x", sha256.Sum256(leaf.Raw))}},
	}
	for _, name := range leaf.Subject.Names {
		if name.Type.Equal(asn1.X509UID()) {
			uid, _ := name.Value.(string)
			if uid == "" || user.UID != "" {
				return nil, fmt.Errorf("the certificate of %q has an empty UID, or more than one", user.Username)
			}
			user.UID = uid
		}
	}
	return user, nil
}
