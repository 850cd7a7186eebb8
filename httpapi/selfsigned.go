package httpapi

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/renameio/v2"
)

const (
	// selfSignedLifetime is long because a certificate is renewed at start-up only.
	selfSignedLifetime = 10 * 365 * 24 * time.Hour
	renewBefore        = 365 * 24 * time.Hour
	clockSkew          = time.Hour
)

// SelfSigned returns a serving certificate for the node's name and addresses. It
// keeps it in dir as kubelet.crt and kubelet.key, and replaces a pair that is
// damaged, near its end or for other names.
func SelfSigned(dir, nodeName string, ips []net.IP) (*tls.Certificate, error) {
	certPath, keyPath := filepath.Join(dir, "kubelet.crt"), filepath.Join(dir, "kubelet.key")
	if kept, err := tls.LoadX509KeyPair(certPath, keyPath); err == nil && stillFits(kept.Leaf, nodeName, ips) {
		return &kept, nil
	}
	certPEM, keyPEM, err := generatePair(nodeName, ips)
	if err != nil {
		return nil, fmt.Errorf("making a serving certificate: %w", err)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("keeping the serving certificate: %w", err)
	}
	for path, content := range map[string][]byte{keyPath: keyPEM, certPath: certPEM} {
		if err := renameio.WriteFile(path, content, 0o600, renameio.WithTempDir(dir)); err != nil {
			return nil, fmt.Errorf("keeping the serving certificate: %w", err)
		}
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	return &pair, err
}

func stillFits(cert *x509.Certificate, nodeName string, ips []net.IP) bool {
	now := time.Now()
	return !now.Before(cert.NotBefore) && now.Add(renewBefore).Before(cert.NotAfter) &&
		slices.Equal(cert.DNSNames, []string{nodeName}) &&
		slices.EqualFunc(cert.IPAddresses, ips, net.IP.Equal)
}

func generatePair(nodeName string, ips []net.IP) (certPEM, keyPEM []byte, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: nodeName},
		DNSNames:              []string{nodeName},
		IPAddresses:           ips,
		NotBefore:             time.Now().Add(-clockSkew),
		NotAfter:              time.Now().Add(selfSignedLifetime),
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), nil
}
