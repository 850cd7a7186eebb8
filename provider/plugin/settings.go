package plugin

import (
	"context"
	"errors"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// Settings are the plugin provider's variables.
type Settings struct {
	Address           Address       `env:"VKUBELET_PLUGIN_URL,required" allowed:"unix:///path, http://host:port or https://host:port" doc:"Where the plugin listens."`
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
	case s.Address == "":
	case s.Address.URL().Scheme == "https":
	case s.CAFile != "":
		loader.Refuse(caVar, "%s is not an https address", urlVar)
	case s.CertFile != "":
		loader.Refuse(certVar, "%s is not an https address", urlVar)
	}
}

// Open implements provider.Settings.
func (s *Settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	return Opener(s.options())(ctx, host)
}

// CheckBackend implements provider.BackendChecker.
func (s *Settings) CheckBackend(ctx context.Context) error { return s.options().Probe(ctx) }

func (s *Settings) options() Options {
	return Options{
		URL: s.Address.URL(), CA: s.ca, CertFile: string(s.CertFile), KeyFile: string(s.KeyFile), TokenFile: string(s.TokenFile),
		AllowPlainSecrets: s.AllowPlainSecrets, Dialect: s.Dialect, PollPeriod: s.PollPeriod, Timeout: s.Timeout,
	}
}

// Address is where a plugin listens, with its scheme.
type Address string

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *Address) UnmarshalText(text []byte) error {
	scheme, rest, found := strings.Cut(string(text), "://")
	switch {
	case !found:
		return errors.New("it must say how the plugin is reached")
	case !strings.EqualFold(scheme, "unix"):
		return (*setting.ServerURL)(a).UnmarshalText(text)
	case !filepath.IsAbs(rest):
		return errors.New("a socket's path must be absolute, which makes three slashes")
	}
	*a = Address((&url.URL{Scheme: "unix", Path: filepath.Clean(rest)}).String())
	return nil
}

// URL returns the address in parts.
func (a Address) URL() *url.URL { return setting.ServerURL(a).URL() }
