package auth

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/pem"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
)

type keyPair struct {
	cert *x509.Certificate
	key  ed25519.PrivateKey
}

func (p keyPair) pem() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: p.cert.Raw})
}

// issue makes bob's client certificate, as changed. It is self-signed if the issuer is the zero value.
func issue(t *testing.T, issuer keyPair, changes ...func(*x509.Certificate)) keyPair {
	public, key, err := ed25519.GenerateKey(rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "bob", Organization: []string{"ops"}}, NotAfter: time.Now().Add(time.Hour),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	for _, change := range changes {
		change(template)
	}
	if issuer.cert == nil {
		issuer = keyPair{template, key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.cert, public, issuer.key)
	must(t, err)
	cert, err := x509.ParseCertificate(der)
	must(t, err)
	return keyPair{cert, key}
}

func asCA(c *x509.Certificate) {
	c.Subject, c.ExtKeyUsage = pkix.Name{CommonName: "ca"}, nil
	c.IsCA, c.BasicConstraintsValid = true, true
}

func withUID(uid string) func(*x509.Certificate) {
	return func(c *x509.Certificate) {
		c.Subject.ExtraNames = append(c.Subject.ExtraNames, pkix.AttributeTypeAndValue{Type: []int{1, 3, 6, 1, 4, 1, 57683, 2}, Value: uid})
	}
}

// present returns the user of a request with the certificates, or an empty one.
func present(t *testing.T, clientCA *ClientCA, authorization string, chain ...keyPair) authenticationv1.UserInfo {
	d, _ := newDelegate(t, clientCA)
	request := requestWith(t.Context(), authorization)
	request.TLS = &tls.ConnectionState{}
	for _, pair := range chain {
		request.TLS.PeerCertificates = append(request.TLS.PeerCertificates, pair.cert)
	}
	if user, _ := d.Authenticate(request); user != nil {
		return *user
	}
	return authenticationv1.UserInfo{}
}

func TestClientCertificates(t *testing.T) {
	root, otherRoot := issue(t, keyPair{}, asCA), issue(t, keyPair{}, asCA)
	intermediate, bob := issue(t, root, asCA), issue(t, root, withUID("42"))
	clientCA, err := NewClientCA(root.pem())
	must(t, err)

	digest := sha256.Sum256(bob.cert.Raw)
	equal(t, "the user", authenticationv1.UserInfo{
		Username: "bob", UID: "42", Groups: []string{"ops", "system:authenticated"},
		Extra: map[string]authenticationv1.ExtraValue{"authentication.kubernetes.io/credential-id": {"X509SHA256=" + hex.EncodeToString(digest[:])}},
	}, present(t, clientCA, "", bob))
	equal(t, "through an intermediate", "bob", present(t, clientCA, "", issue(t, intermediate), intermediate).Username)
	equal(t, "with a token too", "bob", present(t, clientCA, "Bearer good", bob).Username)
	equal(t, "with no client CA", "", present(t, nil, "", bob).Username)

	for name, chain := range map[string][]keyPair{
		"none":                     nil,
		"of another CA":            {issue(t, otherRoot), otherRoot},
		"without its intermediate": {issue(t, intermediate)},
		"signed by a client":       {issue(t, bob), bob},
		"before a good one":        {issue(t, keyPair{}), bob},
		"for a server":             {issue(t, root, func(c *x509.Certificate) { c.ExtKeyUsage[0] = x509.ExtKeyUsageServerAuth })},
		"expired":                  {issue(t, root, func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Minute) })},
		"nameless":                 {issue(t, root, func(c *x509.Certificate) { c.Subject.CommonName = "" })},
		"with an empty UID":        {issue(t, root, withUID(""))},
		"with two UIDs":            {issue(t, root, withUID("1"), withUID("2"))},
	} {
		equal(t, name, authenticationv1.UserInfo{}, present(t, clientCA, "", chain...))
		equal(t, name+", beside a good token", "alice", present(t, clientCA, "Bearer good", chain...).Username)
	}
}

func TestClientCAIsReplacedUnlessDamaged(t *testing.T) {
	before, after := issue(t, keyPair{}, asCA), issue(t, keyPair{}, asCA)
	clientCA, err := NewClientCA(before.pem())
	must(t, err)
	must(t, clientCA.Set(after.pem()))
	for _, damaged := range []string{"", "not PEM"} {
		if err := clientCA.Set([]byte(damaged)); err == nil || !strings.Contains(err.Error(), "client CA") {
			t.Errorf("the bundle %q gave %v", damaged, err)
		}
	}
	equal(t, "a client of the old CA", "", present(t, clientCA, "", issue(t, before)).Username)
	equal(t, "a client of the new CA", "bob", present(t, clientCA, "", issue(t, after)).Username)
}

// With no roots, crypto/x509 would verify against the host's public authorities.
func TestClientCAWithNoAuthoritiesVerifiesNothing(t *testing.T) {
	connection := &tls.ConnectionState{PeerCertificates: []*x509.Certificate{issue(t, keyPair{}).cert}}
	damaged, _ := NewClientCA([]byte("not PEM"))
	if user, err := damaged.userOf(connection); user != nil || err != nil {
		t.Errorf("got %v, %v; want the certificate to be ignored", user, err)
	}
}
