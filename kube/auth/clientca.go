package auth

import (
	"crypto/x509"
	"fmt"
	"sync/atomic"

	"k8s.io/apiserver/pkg/server/dynamiccertificates"
)

// ClientCA holds the authorities whose client certificates are accepted. They can
// be replaced while in use. It is a dynamiccertificates.CAContentProvider.
type ClientCA struct {
	current atomic.Pointer[dynamiccertificates.CAContentProvider]
}

// NewClientCA takes PEM certificates.
func NewClientCA(bundle []byte) (*ClientCA, error) {
	c := &ClientCA{}
	return c, c.Set(bundle)
}

// Set replaces the authorities, unless it returns an error.
func (c *ClientCA) Set(bundle []byte) error {
	content, err := dynamiccertificates.NewStaticCAContent(c.Name(), bundle)
	if err != nil {
		return fmt.Errorf("reading the client CA: %w", err)
	}
	c.current.Store(&content)
	return nil
}

func (*ClientCA) Name() string { return "client CA" }

func (c *ClientCA) CurrentCABundleContent() []byte {
	return (*c.current.Load()).CurrentCABundleContent()
}

func (c *ClientCA) VerifyOptions() (x509.VerifyOptions, bool) {
	return (*c.current.Load()).VerifyOptions()
}

// AddListener does nothing, since the authenticator asks anew for each request.
func (*ClientCA) AddListener(dynamiccertificates.Listener) {}
