package config

import (
	"encoding/hex"
	"errors"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/agent/systemd"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/join"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/telemetry"
)

const orJoin = "name a kubeconfig, or join with VKUBELET_SERVER, VKUBELET_TOKEN and VKUBELET_CA_CERT_HASH"

// ErrConflict marks two variables that are each valid, but exclude one another.
var ErrConflict = errors.New("unset one of them")

// PKIDir returns the folder of the node's keys and certificates.
func (c *Config) PKIDir() string { return filepath.Join(string(c.StateDir), "pki") }

func (c *Config) loadCredentials() {
	if c.Loader.Failed("KUBECONFIG") || c.loadJoining() {
		return
	}
	named := len(c.Kubeconfig) > 0
	if inCluster := c.Loader.Getenv("KUBERNETES_SERVICE_HOST") != ""; !named && !inCluster {
		home := c.Loader.Getenv("HOME")
		switch {
		case home != "":
			c.Kubeconfig = setting.PathList{filepath.Join(home, ".kube", "config")}
		case c.StaticPodPath != "":
			c.AwaitsCredentials = true
			return
		default:
			c.Loader.Refuse("KUBECONFIG", "the agent is not in a cluster, and has no HOME to look in; "+orJoin)
			return
		}
	}
	if len(c.Kubeconfig) > 0 && c.mayAwait(c.Kubeconfig...) {
		c.AwaitsCredentials = true
		return
	}
	var err error
	if c.Credentials, err = kube.LoadCredentials(c.Kubeconfig, string(c.Server)); err != nil && named {
		c.Loader.Refuse("KUBECONFIG", "%w", err)
	} else if err != nil {
		c.Loader.Refuse("KUBECONFIG", "%w; %s", err, orJoin)
	}
}

// mayAwait reports whether none of the files exists, on a node that has static pods to run meanwhile.
func (c *Config) mayAwait(files ...string) bool {
	exists := func(path string) bool {
		_, err := os.Stat(path)
		return !errors.Is(err, fs.ErrNotExist)
	}
	return c.StaticPodPath != "" && !slices.ContainsFunc(files, exists)
}

// LoadLateCredentials reads the kubeconfig of a node that AwaitsCredentials.
func (c *Config) LoadLateCredentials() (*kube.Credentials, error) {
	if len(c.Kubeconfig) == 0 {
		return nil, errors.New("none are set; " + orJoin)
	}
	return kube.LoadCredentials(c.Kubeconfig, string(c.Server))
}

// APIServerForPods returns where pods find the API server if they reach no Service address.
// It is nil if that is not known. creds may be nil.
func (c *Config) APIServerForPods(creds *kube.Credentials) *url.URL {
	switch {
	case c.PodAPIServer != "":
		return c.PodAPIServer.URL()
	case creds != nil:
		address, _, _ := rest.DefaultServerUrlFor(creds.RESTConfig()) // loading the credentials has checked it
		return address
	}
	return nil
}

// loadJoining reports whether the node gets its credentials by joining, or has done so.
func (c *Config) loadJoining() bool {
	const tokenVar, hashVar, fileVar = "VKUBELET_TOKEN", "VKUBELET_CA_CERT_HASH", "VKUBELET_BOOTSTRAP_KUBECONFIG"
	given := c.Loader.Given
	switch {
	case given("KUBECONFIG") && (given(tokenVar) || given(fileVar)):
		c.Loader.Refuse("KUBECONFIG", "a node that joins through %s or %s gets credentials of its own, so %w", tokenVar, fileVar, ErrConflict)
		return true
	case given("KUBECONFIG"):
		return false
	case given(tokenVar) && given(fileVar):
		c.Loader.Refuse(fileVar, "%s is another way to join, so %w", tokenVar, ErrConflict)
		return true
	}

	settings := &join.Settings{
		Dir: c.PKIDir(), NodeName: c.NodeName, Server: string(c.Server),
		Token: string(c.Token), CAHashes: c.CACertHashes, BootstrapKubeconfig: string(c.BootstrapKubeconfig),
	}
	if !given(tokenVar) && !given(hashVar) && !given(fileVar) && (c.StateDir == "" || !settings.HasJoined()) {
		return false
	}
	c.Joining = settings
	var problems []*join.SettingError
	c.Credentials, problems = settings.Load()
	if c.Credentials == nil && given(fileVar) && c.mayAwait(settings.BootstrapKubeconfig) {
		c.AwaitsCredentials = true
		problems = slices.DeleteFunc(problems, func(problem *join.SettingError) bool { return problem.Variable == fileVar })
	}
	// Problems that merely follow from an invalid value would mislead.
	if !slices.ContainsFunc([]string{tokenVar, fileVar, "VKUBELET_NODE_NAME", "VKUBELET_STATE_DIR"}, c.Loader.Failed) {
		for _, problem := range problems {
			c.Loader.Refuse(problem.Variable, "%w", problem.Err)
		}
	}
	return true
}

func (c *Config) loadCertificates() {
	const certVar, keyVar, caVar = "APISERVER_CERT_LOCATION", "APISERVER_KEY_LOCATION", "APISERVER_CA_CERT_LOCATION"
	c.ClientCA = c.Loader.ReadAuthorities(caVar, c.ClientCAFile)
	if c.ServingCertCSR && c.CertFile != "" {
		c.Loader.Refuse("VKUBELET_SERVING_CERT_CSR", "%s already gives the certificate, so unset one of them", certVar)
	}
	c.ServingCert = c.Loader.ReadKeyPair(certVar, keyVar, c.CertFile, c.KeyFile)
}

func (c *Config) loadBackendKubeconfig(path string) (*rest.Config, error) {
	creds, err := kube.LoadCredentials([]string{path}, "")
	if err != nil {
		return nil, err
	}
	c.Loader.SecretFiles = append(c.Loader.SecretFiles, creds.SecretFiles...)
	return creds.RESTConfig(), nil
}

// credentialFiles returns every file from which the agent may take a key or a token, but for
// those in its state directory. Certificates count if the agent's user could replace them.
func (c *Config) credentialFiles() []string {
	files := slices.Concat([]string{string(c.KeyFile), string(c.BootstrapKubeconfig)}, c.Kubeconfig)
	files = append(files, telemetry.KeyFiles(c.environ)...)
	// All services' credentials are hidden, since a pod may be running when the agent first gets one.
	files = append(files, systemd.CredentialsRoot, c.Loader.Getenv(credentialsVariable))
	// Hiding a file also hides what is later added to the folders above it, here /etc, so list it only if it exists.
	if _, err := os.Stat(c.Program.EnvFile()); err == nil {
		files = append(files, c.Program.EnvFile())
	}
	all := []*kube.Credentials{c.Credentials}
	if c.BootstrapKubeconfig != "" {
		// A node that has joined may have removed the file, so an error is no mistake.
		bootstrap, _ := kube.LoadCredentials([]string{string(c.BootstrapKubeconfig)}, string(c.Server))
		all = append(all, bootstrap)
	}
	certificates := []string{string(c.CertFile), string(c.ClientCAFile)}
	for _, creds := range all {
		if creds != nil {
			files = append(files, creds.SecretFiles...)
			certificates = append(certificates, creds.CAFile, creds.CertFile)
		}
	}
	certificates = slices.DeleteFunc(certificates, func(path string) bool {
		return unix.Access(path, unix.W_OK) != nil && unix.Access(filepath.Dir(path), unix.W_OK) != nil
	})
	return slices.DeleteFunc(append(files, certificates...), func(path string) bool { return path == "" })
}

// PublicSecrets returns the files with keys or tokens that everyone can read.
func (c *Config) PublicSecrets() []string {
	secrets := append(slices.Clone(c.Loader.SecretFiles), string(c.BootstrapKubeconfig))
	// A pod's token has the mode that its kubelet gave it, which matters only beside host processes.
	if c.Credentials != nil && (len(c.Kubeconfig) > 0 || c.Kind.Capabilities.HostFiles) {
		secrets = append(secrets, c.Credentials.SecretFiles...)
	}
	return slices.DeleteFunc(secrets, func(path string) bool {
		info, err := os.Stat(path)
		return err != nil || info.Mode().Perm()&0o004 == 0
	})
}

// Token is a bootstrap token.
type Token string

// UnmarshalText implements encoding.TextUnmarshaler.
func (t *Token) UnmarshalText(text []byte) error {
	token := strings.ToLower(string(text))
	switch {
	case strings.HasPrefix(token, "k10") && strings.Contains(token, "::"):
		return errors.New("this is a token of k3s's own; join k3s through VKUBELET_BOOTSTRAP_KUBECONFIG, as docs/install.md shows")
	case strings.Contains(token, "--token"):
		return errors.New("give only the word that follows --token")
	case !regexp.MustCompile(`^[a-z0-9]{6}\.[a-z0-9]{16}$`).MatchString(token):
		return errors.New("not 6 letters or digits, a dot, and 16 more")
	}
	*t = Token(token)
	return nil
}

// String keeps the token out of whatever prints a Config.
func (Token) String() string { return setting.Hidden }

// CAHashes each have the form sha256:<lower-case hexadecimal>.
type CAHashes []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (h *CAHashes) UnmarshalText(text []byte) (err error) {
	*h, err = setting.ParseList(text, func(item string) (string, error) {
		digits := strings.TrimPrefix(strings.ToLower(item), "sha256:")
		if sum, err := hex.DecodeString(digits); err != nil || len(sum) != 32 {
			return "", errors.New("is not a SHA-256 hash")
		}
		return "sha256:" + digits, nil
	})
	return err
}
