package gateway

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
)

// protocol is the link's, for ALPN.
const protocol = "vkubelet-gateway/1"

// Fingerprint names a public key.
type Fingerprint string

// Key is what one end of a link proves itself with. It lives in memory only.
type Key struct {
	certificate tls.Certificate
	Fingerprint Fingerprint
}

// NewKey makes one. Its certificate has no names and no dates, so no clock need be right.
func NewKey() (*Key, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	return &Key{tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}, fingerprintOf(leaf)}, nil
}

func fingerprintOf(certificate *x509.Certificate) Fingerprint {
	sum := sha256.Sum256(certificate.RawSubjectPublicKeyInfo)
	return Fingerprint("sha256:" + hex.EncodeToString(sum[:]))
}

// PeerKey returns the key that the other end has proved to hold, after the handshake.
func PeerKey(state tls.ConnectionState) Fingerprint { return fingerprintOf(state.PeerCertificates[0]) }

// ErrWrongGateway says that whoever answered does not hold the Record's key.
var ErrWrongGateway = errors.New("the server does not have the key that the gateway's Service names")

// ClientConfig accepts only the gateway with this key.
func (k *Key) ClientConfig(gateway Fingerprint) *tls.Config {
	config := k.config()
	// The fingerprint stands in for an authority.
	config.InsecureSkipVerify = true
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if PeerKey(state) != gateway {
			return ErrWrongGateway
		}
		return nil
	}
	return config
}

// ServerConfig accepts any key. The caller must compare PeerKey with the Node that the Hello names.
func (k *Key) ServerConfig() *tls.Config {
	config := k.config()
	config.ClientAuth, config.SessionTicketsDisabled = tls.RequireAnyClientCert, true
	return config
}

func (k *Key) config() *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{k.certificate}, MinVersion: tls.VersionTLS13, NextProtos: []string{protocol}}
}
