package agent

import (
	"errors"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/kube"
)

// Remote returns the cluster provider's credentials.
func (c *Config) Remote() *rest.Config { return c.remote.RESTConfig() }

// PluginCA returns the content of PluginCAFile.
func (c *Config) PluginCA() []byte { return c.pluginCA }

func (l *loader) checkRemote() {
	c := &l.config
	if c.Provider.remote() && c.PodAPIServer == "" && c.Server == "" && len(c.Kubeconfig) == 0 && c.joining == nil && c.credentials != nil {
		l.refuse("VKUBELET_POD_API_SERVER", "the agent knows the API server only by its Service address, which leads elsewhere or nowhere from where the pods run")
	}
	switch c.Provider {
	case Cluster:
		l.loadRemoteCluster()
	case Plugin:
		l.checkPlugin()
	}
}

func (l *loader) loadRemoteCluster() {
	const variable = "VKUBELET_REMOTE_KUBECONFIG"
	c := &l.config
	if c.RemoteBalancerClass != "" && len(validation.IsQualifiedName(c.RemoteBalancerClass)) > 0 {
		l.refuse("VKUBELET_REMOTE_LOAD_BALANCER_CLASS", "no class can have this name")
	}
	if c.RemoteKubeconfig == "" {
		l.refuse(variable, "the cluster provider needs it")
		return
	}
	var err error
	if c.remote, err = kube.LoadCredentials([]string{string(c.RemoteKubeconfig)}, ""); err != nil {
		l.refuse(variable, "%w", err)
	}
}

func (l *loader) checkPlugin() {
	const urlVar, caVar, certVar, keyVar, tokenVar = "VKUBELET_PLUGIN_URL", "VKUBELET_PLUGIN_CA", "VKUBELET_PLUGIN_CERT", "VKUBELET_PLUGIN_KEY", "VKUBELET_PLUGIN_TOKEN_FILE"
	c := &l.config
	c.pluginCA = l.readAuthorities(caVar, c.PluginCAFile)
	l.readPair(certVar, keyVar, c.PluginCertFile, c.PluginKeyFile)
	if token := l.readFile(tokenVar, c.PluginTokenFile); c.PluginTokenFile != "" && !regexp.MustCompile(`^\s*[!-~]+\s*$`).Match(token) {
		l.refuse(tokenVar, "the file must hold the token and nothing else, in ASCII with no byte-order mark")
	}
	switch {
	case c.PluginURL == "":
		l.refuse(urlVar, "the plugin provider needs it")
	case c.PluginURL.URL().Scheme == "https":
	case c.PluginCAFile != "":
		l.refuse(caVar, "%s is not an https address", urlVar)
	case c.PluginCertFile != "":
		l.refuse(certVar, "%s is not an https address", urlVar)
	}
}

// PluginURL is a plugin's address, with its scheme.
type PluginURL string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *PluginURL) UnmarshalText(text []byte) error {
	scheme, rest, found := strings.Cut(string(text), "://")
	switch {
	case !found:
		return errors.New("it must say how the plugin is reached")
	case !strings.EqualFold(scheme, "unix"):
		return (*ServerURL)(p).UnmarshalText(text)
	case !filepath.IsAbs(rest):
		return errors.New("a socket's path must be absolute, which makes three slashes")
	}
	*p = PluginURL((&url.URL{Scheme: "unix", Path: filepath.Clean(rest)}).String())
	return nil
}

// URL returns the address in parts.
func (p PluginURL) URL() *url.URL { return ServerURL(p).URL() }
