package kube

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"testing"

	"k8s.io/client-go/rest"
)

func TestCurrentConfigHasTheRotatedCertificate(t *testing.T) {
	creds := &Credentials{config: &rest.Config{TLSClientConfig: rest.TLSClientConfig{CertFile: "old.crt", KeyFile: "old.key"}}, rotation: &rotation{}}
	public, private, _ := ed25519.GenerateKey(nil)
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	if err != nil {
		t.Fatal(err)
	}
	creds.rotation.current.Store(&tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private})

	config, err := creds.CurrentConfig()
	if err != nil {
		t.Fatal(err)
	}
	settings, err := rest.TLSConfigFor(config)
	if err != nil {
		t.Fatal(err)
	}
	if offered, err := settings.GetClientCertificate(nil); err != nil || !bytes.Equal(offered.Certificate[0], der) {
		t.Errorf("it offers another certificate: %v", err)
	}
}
