package kube

import (
	"crypto/tls"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"
	"k8s.io/client-go/util/connrotation"
)

// rotation lets a client certificate be replaced under the clients that use it.
type rotation struct {
	current atomic.Pointer[tls.Certificate]
	dialer  *connrotation.Dialer
	refused Signal
	// Clients share connections only if they share these holders.
	getCert *transport.GetCertHolder
	dial    *transport.DialHolder
}

// newRotation returns nil if config has no client certificate.
func newRotation(config *rest.Config) (*rotation, error) {
	cert, err := dataOrFile(config.CertData, config.CertFile)
	if err != nil {
		return nil, err
	}
	key, err := dataOrFile(config.KeyData, config.KeyFile)
	if err != nil || config.CertFile == "" && len(cert) == 0 {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, err
	}
	r := &rotation{
		dialer:  connrotation.NewDialer((&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext),
		refused: NewSignal(),
	}
	r.current.Store(&pair)
	r.getCert = &transport.GetCertHolder{GetCert: func() (*tls.Certificate, error) { return r.current.Load(), nil }}
	r.dial = &transport.DialHolder{Dial: r.dialer.DialContext}
	return r, nil
}

func dataOrFile(data []byte, path string) ([]byte, error) {
	if len(data) > 0 || path == "" {
		return data, nil
	}
	return os.ReadFile(path)
}

// Certificate returns the client certificate in use, or nil if there is none.
func (c *Credentials) Certificate() *tls.Certificate {
	if c.rotation == nil {
		return nil
	}
	return c.rotation.current.Load()
}

// Rotate replaces the Certificate, which must not be nil, for all clients made
// from c. It closes their connections, because a connection keeps the certificate of its handshake.
func (c *Credentials) Rotate(cert *tls.Certificate) {
	c.rotation.current.Store(cert)
	c.rotation.dialer.CloseAll()
}

// Refused is signalled when the API server answers Unauthorized to the
// Certificate, which must not be nil.
func (c *Credentials) Refused() <-chan struct{} { return c.rotation.refused }

// transportFor takes c's config with a client's own settings on top.
func (c *Credentials) transportFor(config *rest.Config) (http.RoundTripper, error) {
	settings, err := config.TransportConfig()
	if err != nil {
		return nil, err
	}
	if r := c.rotation; r != nil {
		settings.TLS.CertFile, settings.TLS.KeyFile, settings.TLS.CertData, settings.TLS.KeyData = "", "", nil, nil
		settings.TLS.GetCertHolder, settings.DialHolder = r.getCert, r.dial
		settings.Wrap(func(next http.RoundTripper) http.RoundTripper { return unauthorizedWatcher{next, r.refused} })
	}
	return transport.New(settings)
}

type unauthorizedWatcher struct {
	next    http.RoundTripper
	refused Signal
}

func (w unauthorizedWatcher) WrappedRoundTripper() http.RoundTripper { return w.next }

func (w unauthorizedWatcher) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := w.next.RoundTrip(request)
	if err == nil && response.StatusCode == http.StatusUnauthorized {
		w.refused.Notify()
	}
	return response, err
}
