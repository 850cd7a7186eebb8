// Package kube and its sub-packages make all the calls to the API server.
package kube

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/transport"
	"k8s.io/client-go/util/connrotation"
)

// Credentials say where the API server is and who the agent is to it.
type Credentials struct {
	Cluster
	// SecretFiles are the files that hold a key, a token or a password.
	SecretFiles []string
	// CAFile, CertFile and KeyFile are set for what is kept in a file of its own.
	CAFile, CertFile, KeyFile string

	config   *rest.Config
	rotation *rotation
}

// LoadCredentials merges the kubeconfig files as kubectl does; given none, it
// takes the service account of the pod that the agent runs in. A server that is
// not empty replaces the address found there.
func LoadCredentials(kubeconfigs []string, server string) (*Credentials, error) {
	if len(kubeconfigs) == 0 {
		return inCluster(server)
	}
	return fromKubeconfigs(kubeconfigs, server)
}

// RESTConfig returns a copy of the settings, for a client of another cluster.
func (c *Credentials) RESTConfig() *rest.Config { return rest.CopyConfig(c.config) }

func newCredentials(config *rest.Config) (creds *Credentials, err error) {
	creds = &Credentials{
		Cluster: Cluster{Server: config.Host, ServerName: config.ServerName, Unverified: config.Insecure || !rest.IsConfigTransportTLS(*config)},
		CAFile:  config.CAFile, CertFile: config.CertFile, KeyFile: config.KeyFile,
		config: config,
	}
	if creds.rotation, err = newRotation(config); err == nil {
		// Authorities are not parsed until a transport is made.
		_, err = creds.transportFor(config)
	}
	if err != nil {
		return nil, fmt.Errorf("its certificates or credentials are unusable: %w", err)
	}
	if creds.CA, err = dataOrFile(config.CAData, config.CAFile); err != nil {
		return nil, err
	}
	for _, file := range []string{config.KeyFile, config.BearerTokenFile} {
		if file != "" {
			creds.SecretFiles = append(creds.SecretFiles, file)
		}
	}
	return creds, nil
}

func inCluster(server string) (*Credentials, error) {
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("the pod's service account is unusable: %w", err)
	}
	if server != "" {
		config.Host = server
	}
	return newCredentials(config)
}

func fromKubeconfigs(paths []string, server string) (*Credentials, error) {
	merged, err := (&clientcmd.ClientConfigLoadingRules{Precedence: paths}).Load()
	if err != nil {
		return nil, loadFailure(paths)
	}
	if merged.Contexts[merged.CurrentContext] == nil {
		// The loader silently skips missing files.
		for _, path := range paths {
			if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
				return nil, fmt.Errorf("%s does not exist", path)
			}
		}
	}
	return fromConfig(merged, server)
}

// loadFailure stands in for the loader's error, which may quote the file, keys and all.
func loadFailure(paths []string) error {
	for _, path := range paths {
		_, err := clientcmd.LoadFromFile(path)
		if err == nil || errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
			return err
		}
		return fmt.Errorf("%s is not a valid kubeconfig; `kubectl config view --kubeconfig %[1]s` says why, and may print its secrets", path)
	}
	return errors.New("its files cannot be merged")
}

func fromConfig(merged *api.Config, server string) (*Credentials, error) {
	current := merged.Contexts[merged.CurrentContext]
	if current == nil {
		return nil, fmt.Errorf("its current-context (%q) names none of its contexts", merged.CurrentContext)
	}
	if merged.Clusters[current.Cluster] == nil {
		return nil, fmt.Errorf("its current context names the cluster %q, which it does not define", current.Cluster)
	}
	if proxy := merged.Clusters[current.Cluster].ProxyURL; proxy != "" {
		// Checked here, since the loader's error would quote the password.
		if address, err := url.Parse(proxy); err != nil || !slices.Contains([]string{"http", "https", "socks5"}, address.Scheme) {
			return nil, errors.New("its proxy-url is not an http, https or socks5 URL")
		}
	}
	user := merged.AuthInfos[current.AuthInfo]
	if user == nil && current.AuthInfo != "" {
		return nil, fmt.Errorf("its current context names the user %q, which it does not define", current.AuthInfo)
	}

	overrides := &clientcmd.ConfigOverrides{}
	overrides.ClusterInfo.Server = server
	config, err := clientcmd.NewNonInteractiveClientConfig(*merged, "", overrides, nil).ClientConfig()
	if err != nil {
		return nil, err
	}
	if address, _, err := rest.DefaultServerUrlFor(config); err != nil || address.User != nil {
		// The address is left out, since it may hold a password.
		return nil, errors.New("its server is not of the form https://host:port")
	}
	creds, err := newCredentials(config)
	if err != nil {
		return nil, err
	}
	creds.ProxyURL = merged.Clusters[current.Cluster].ProxyURL
	if user != nil && user.LocationOfOrigin != "" && (len(user.ClientKeyData) > 0 || user.Token != "" || user.Password != "") {
		creds.SecretFiles = append(creds.SecretFiles, user.LocationOfOrigin)
	}
	return creds, nil
}

// Cluster says where the API server is and how it is verified.
type Cluster struct {
	Server string
	// CA holds the PEM certificates that vouch for the API server, if any were given.
	CA []byte
	// ServerName and ProxyURL are a kubeconfig's tls-server-name and proxy-url.
	ServerName, ProxyURL string
	// Unverified says that the server's certificate is not checked.
	Unverified bool
}

// WithToken returns credentials that hold the token in memory only. Without a
// token they are anonymous.
func (c Cluster) WithToken(token string) (*Credentials, error) {
	return fromConfig(c.config(&api.AuthInfo{Token: token}), "")
}

// Kubeconfig returns the content of a file for a PEM certificate and its key.
func (c Cluster) Kubeconfig(cert, key []byte) ([]byte, error) {
	return clientcmd.Write(*c.config(&api.AuthInfo{ClientCertificateData: cert, ClientKeyData: key}))
}

func (c Cluster) config(user *api.AuthInfo) *api.Config {
	const name = "default"
	return &api.Config{
		Clusters: map[string]*api.Cluster{name: {
			Server: c.Server, CertificateAuthorityData: c.CA,
			TLSServerName: c.ServerName, ProxyURL: c.ProxyURL, InsecureSkipTLSVerify: c.Unverified,
		}},
		AuthInfos:      map[string]*api.AuthInfo{name: user},
		Contexts:       map[string]*api.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}
}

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

// CurrentConfig is RESTConfig with the Certificate, for a connection that no Client makes. Ask again for each.
func (c *Credentials) CurrentConfig() (*rest.Config, error) {
	config, cert := c.RESTConfig(), c.Certificate()
	if cert == nil {
		return config, nil
	}
	key, err := x509.MarshalPKCS8PrivateKey(cert.PrivateKey)
	if err != nil {
		return nil, err
	}
	config.CertFile, config.KeyFile, config.CertData = "", "", nil
	config.KeyData = pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})
	for _, der := range cert.Certificate {
		config.CertData = append(config.CertData, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return config, nil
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
