package plugin

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"
)

const (
	defaultPollPeriod = 5 * time.Second
	defaultTimeout    = time.Minute
	// defaultSettle is how long a plugin may take to show a change in its statuses.
	// The Slurm plugin caches them for ten seconds.
	defaultSettle = 30 * time.Second

	allowPlain = "VKUBELET_PLUGIN_ALLOW_PLAIN_SECRETS=true"
)

// Options are the operator's settings.
type Options struct {
	// URL is http:// or https://, either with an optional path prefix, or unix:///path.
	URL *url.URL
	// CA is in PEM; nil means the host's.
	CA []byte
	// CertFile and KeyFile are the client certificate, read again for each new connection.
	CertFile, KeyFile string
	// TokenFile holds the bearer token, read again for each request.
	TokenFile string
	// AllowPlainSecrets lets Secrets and tokens go over plain HTTP beyond loopback.
	AllowPlainSecrets bool
	// Dialect says which plugin this is. Portable has the agent find out.
	Dialect Dialect
	// PollPeriod is the pause between two requests for the pods' status.
	PollPeriod time.Duration
	// Timeout bounds one request.
	Timeout time.Duration

	// settle is defaultSettle, but in tests.
	settle time.Duration
}

func (o Options) withDefaults() Options {
	o.PollPeriod = cmp.Or(o.PollPeriod, defaultPollPeriod)
	o.Timeout = cmp.Or(o.Timeout, defaultTimeout)
	o.settle = cmp.Or(o.settle, defaultSettle)
	return o
}

func (o Options) validate() error {
	switch u := o.URL; {
	case u == nil:
		return errors.New("VKUBELET_PLUGIN_URL is not set: give the plugin's address")
	case u.User != nil, u.RawQuery != "":
		return errors.New("VKUBELET_PLUGIN_URL has a user or a query: remove it, and use VKUBELET_PLUGIN_TOKEN_FILE for a token")
	case u.Scheme == "unix" && (u.Host != "" || u.Path == ""):
		return errors.New("VKUBELET_PLUGIN_URL names no socket: write unix:///path, with three slashes")
	case u.Scheme != "unix" && (u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == ""):
		return errors.New("VKUBELET_PLUGIN_URL is no plugin's address: write http://host:port, https://host:port or unix:///path")
	case (o.CertFile == "") != (o.KeyFile == ""):
		return errors.New("only one of VKUBELET_PLUGIN_CERT and VKUBELET_PLUGIN_KEY is set: set both")
	case u.Scheme != "https" && (o.CertFile != "" || o.CA != nil):
		return errors.New("VKUBELET_PLUGIN_CA and VKUBELET_PLUGIN_CERT need TLS: make VKUBELET_PLUGIN_URL https://, or unset them")
	case o.TokenFile != "" && !o.carriesSecrets():
		return errors.New("the token of VKUBELET_PLUGIN_TOKEN_FILE would cross the network in plain HTTP: use https://, or set " + allowPlain)
	case !slices.Contains([]Dialect{Portable, Slurm, Kubernetes, Plain}, o.Dialect):
		return errors.New("VKUBELET_PLUGIN_DIALECT is unknown: give slurm, kubernetes or plain")
	case o.PollPeriod < 0, o.Timeout < 0:
		return errors.New("VKUBELET_PLUGIN_POLL_PERIOD or VKUBELET_PLUGIN_TIMEOUT is negative: give a duration such as 5s")
	}
	return nil
}

func (o Options) carriesSecrets() bool {
	return o.URL.Scheme != "http" || o.AllowPlainSecrets || o.onlyLoopback()
}

// onlyLoopback reports whether Secrets may travel only because the URL names loopback.
// The dialler then holds the name to that.
func (o Options) onlyLoopback() bool {
	address, err := netip.ParseAddr(o.URL.Hostname())
	named := err == nil && address.IsLoopback() || strings.EqualFold(o.URL.Hostname(), "localhost")
	return named && o.URL.Scheme == "http" && !o.AllowPlainSecrets
}

// Probe pings the plugin. Its error says what is wrong and what to do.
func (o Options) Probe(ctx context.Context) error {
	c, err := newClient(o.withDefaults())
	if err != nil {
		return err
	}
	if _, err := c.ping(ctx); err != nil {
		return fmt.Errorf("%s: %s", describe(err, false), advice(err))
	}
	return nil
}

func advice(err error) string {
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		return "set VKUBELET_PLUGIN_CA to the plugin's CA, and use a host name that its certificate has"
	}
	switch code := statusCode(err); {
	case code == http.StatusUnauthorized, code == http.StatusForbidden:
		return "check VKUBELET_PLUGIN_TOKEN_FILE and VKUBELET_PLUGIN_CERT"
	case code >= http.StatusInternalServerError:
		return "see the plugin's log"
	case code != 0:
		return "check that VKUBELET_PLUGIN_URL is the plugin's own address, with no redirect"
	}
	return "check that the plugin runs at VKUBELET_PLUGIN_URL, and any token or client certificate that it asks for"
}
