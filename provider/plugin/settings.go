package plugin

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

const (
	// defaultSettle is how long a plugin may take to show a change in its statuses.
	// The Slurm plugin caches them for ten seconds.
	defaultSettle = 30 * time.Second

	allowPlain = "VKUBELET_PLUGIN_ALLOW_PLAIN_SECRETS=true"
)

// Settings are the plugin provider's variables.
type Settings struct {
	URL               Address       `env:"VKUBELET_PLUGIN_URL,required" allowed:"unix:///path, http://host:port or https://host:port" doc:"Where the plugin listens."`
	Dialect           Dialect       `env:"VKUBELET_PLUGIN_DIALECT" default:"interLink's two are recognised; another gets pods in a cautious form" oneof:"slurm,kubernetes,plain" doc:"Which plugin this is: one of interLink's two, or one that takes a pod as it is written."`
	CAFile            setting.Path  `env:"VKUBELET_PLUGIN_CA" default:"the host's" allowed:"the path of a file of PEM certificates" doc:"The authorities that vouch for the plugin."`
	CertFile          setting.Path  `env:"VKUBELET_PLUGIN_CERT" allowed:"the path of a PEM certificate" doc:"The agent's client certificate. It and its key are read for each new connection."`
	KeyFile           setting.Path  `env:"VKUBELET_PLUGIN_KEY" allowed:"the path of a PEM private key" doc:"That certificate's key."`
	TokenFile         setting.Path  `env:"VKUBELET_PLUGIN_TOKEN_FILE" allowed:"the path of a file that holds one token" doc:"A bearer token for the plugin, read for each request."`
	AllowPlainSecrets bool          `env:"VKUBELET_PLUGIN_ALLOW_PLAIN_SECRETS" envDefault:"false" doc:"Send Secrets and tokens over plain HTTP to an address other than loopback."`
	PollPeriod        time.Duration `env:"VKUBELET_PLUGIN_POLL_PERIOD" envDefault:"5s" min:"10ms" max:"10m" doc:"How often the plugin is asked about all unfinished pods, in one request."`
	Timeout           time.Duration `env:"VKUBELET_PLUGIN_TIMEOUT" envDefault:"60s" min:"100ms" max:"1h" doc:"The time limit of one request, but for a log that is followed."`

	// ca is the content of CAFile.
	ca []byte
	// settle is defaultSettle, but in tests.
	settle time.Duration
}

// Complete implements provider.Completer.
func (s *Settings) Complete(_ provider.AgentSettings, loader *setting.Loader) {
	const urlVar, caVar, certVar, keyVar, tokenVar = "VKUBELET_PLUGIN_URL", "VKUBELET_PLUGIN_CA", "VKUBELET_PLUGIN_CERT", "VKUBELET_PLUGIN_KEY", "VKUBELET_PLUGIN_TOKEN_FILE"
	s.ca = loader.ReadAuthorities(caVar, s.CAFile)
	loader.ReadKeyPair(certVar, keyVar, s.CertFile, s.KeyFile)
	if token := loader.ReadSecretFile(tokenVar, s.TokenFile); s.TokenFile != "" && !regexp.MustCompile(`^\s*[!-~]+\s*$`).Match(token) {
		loader.Refuse(tokenVar, "the file must hold the token and nothing else, in ASCII with no byte-order mark")
	}
	switch {
	case s.URL.Scheme == "" || s.URL.Scheme == "https":
	case s.CAFile != "":
		loader.Refuse(caVar, "%s is not an https address", urlVar)
	case s.CertFile != "":
		loader.Refuse(certVar, "%s is not an https address", urlVar)
	}
}

func (s *Settings) carriesSecrets() bool {
	return s.URL.Scheme != "http" || s.AllowPlainSecrets || s.onlyLoopback()
}

// onlyLoopback reports whether Secrets may travel only because the URL names loopback.
// The dialler then holds the name to that.
func (s *Settings) onlyLoopback() bool {
	address, err := netip.ParseAddr(s.URL.Hostname())
	named := err == nil && address.IsLoopback() || strings.EqualFold(s.URL.Hostname(), "localhost")
	return named && s.URL.Scheme == "http" && !s.AllowPlainSecrets
}

// CheckBackend pings the plugin. Its error says what is wrong and what to do.
func (s *Settings) CheckBackend(ctx context.Context) error {
	c, err := newClient(s)
	if err != nil {
		return err
	}
	if _, err := c.ping(ctx); err != nil {
		return fmt.Errorf("%s: %w", describe(err, fullText), advice(err))
	}
	return nil
}

func advice(err error) provider.Fix {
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

// Address is where a plugin listens, with its scheme.
type Address struct{ url.URL }

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *Address) UnmarshalText(text []byte) error {
	scheme, rest, found := strings.Cut(string(text), "://")
	switch {
	case !found:
		return errors.New("it must say how the plugin is reached")
	case !strings.EqualFold(scheme, "unix"):
		var server setting.ServerURL
		err := server.UnmarshalText(text)
		a.URL = *server.URL()
		return err
	case !filepath.IsAbs(rest):
		return errors.New("a socket's path must be absolute, which makes three slashes")
	}
	a.URL = url.URL{Scheme: "unix", Path: filepath.Clean(rest)}
	return nil
}
