package registry

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	helperTimeout  = 30 * time.Second
	maxFailureText = 1024
)

// credential is anonymous if zero.
type credential struct {
	auth authn.AuthConfig
	// scope is host[:port][/path], where each part of the host may be a glob.
	scope  string
	secret types.UID
}

func (c credential) fingerprint() string {
	text := fmt.Appendf(nil, "%q", []string{c.auth.Username, c.auth.Password, c.auth.IdentityToken, c.auth.RegistryToken})
	return fmt.Sprintf("%x", sha256.Sum256(text))
}

// proofs are the keys under which access to an image is remembered: the credential, and
// its Secret, so that rotating a password does not need the registry.
func (c credential) proofs() []string {
	if c.secret == "" {
		return []string{c.fingerprint()}
	}
	return []string{c.fingerprint(), secretProof + string(c.secret)}
}

func proofsOf(sources []endpoint) (proofs []string) {
	for _, from := range sources {
		for _, c := range from.credentials {
			proofs = append(proofs, c.proofs()...)
		}
	}
	return proofs
}

// redact makes an error's text, which may quote a server's reply, fit for an event.
func (c credential) redact(text string) string {
	basic := base64.RawStdEncoding.EncodeToString([]byte(c.auth.Username + ":" + c.auth.Password))
	if c.auth.Password == "" {
		basic = ""
	}
	for _, secret := range []string{basic, c.auth.Password, c.auth.IdentityToken, c.auth.RegistryToken} {
		if secret != "" {
			text = strings.NewReplacer(secret, "[redacted]", url.QueryEscape(secret), "[redacted]").Replace(text)
		}
	}
	// Tokens that the registry issued, and the signatures of URLs that it redirected to.
	issued := regexp.MustCompile(`(Bearer |[tT]oken"\s*:\s*"|https?://[^\s"?]+\?)[^\s"]*[^\s":]`)
	text = issued.ReplaceAllString(text, "${1}[redacted]")
	return strings.ToValidUTF8(strings.TrimSpace(text[:min(len(text), maxFailureText)]), "")
}

type dockerConfig struct {
	Auths       map[string]json.RawMessage `json:"auths"`
	CredHelpers map[string]string          `json:"credHelpers"`
	CredsStore  string                     `json:"credsStore"`
}

type keyring struct {
	credentials []credential
	// problems say what was unreadable. They never quote it, as a parser's error might.
	problems []string
}

func keyringOf(secrets []*v1.Secret) (ring keyring) {
	for _, secret := range secrets {
		var config dockerConfig
		var err error
		switch secret.Type {
		case v1.SecretTypeDockerConfigJson:
			err = json.Unmarshal(secret.Data[v1.DockerConfigJsonKey], &config)
		case v1.SecretTypeDockercfg:
			err = json.Unmarshal(secret.Data[v1.DockerConfigKey], &config.Auths)
		default:
			ring.problems = append(ring.problems, fmt.Sprintf("pull secret %q is not of type %s", secret.Name, v1.SecretTypeDockerConfigJson))
		}
		if err != nil || !ring.add(config, secret.UID) {
			ring.problems = append(ring.problems, fmt.Sprintf("pull secret %q is not a valid Docker config", secret.Name))
		}
	}
	return ring
}

// add takes the entries that are valid, and reports whether all were.
func (k *keyring) add(config dockerConfig, secret types.UID) (valid bool) {
	valid = true
	for _, key := range slices.Sorted(maps.Keys(config.Auths)) {
		c := credential{scope: scopeOf(key), secret: secret}
		if json.Unmarshal(config.Auths[key], &c.auth) != nil {
			valid = false
		} else if c.auth != (authn.AuthConfig{}) {
			k.credentials = append(k.credentials, c)
		}
	}
	return valid
}

// lookUp returns the credentials for a repository, the most specific first.
func (k *keyring) lookUp(repository string) []credential {
	found := slices.DeleteFunc(slices.Clone(k.credentials), func(c credential) bool { return !covers(c.scope, repository) })
	slices.SortStableFunc(found, func(a, b credential) int { return cmp.Compare(b.scope, a.scope) })
	return found
}

// scopeOf drops the scheme and the API version that a Docker config's key may have.
func scopeOf(key string) string {
	host, prefix, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(key, "https://"), "http://"), "/")
	if version, rest, _ := strings.Cut(prefix, "/"); version == "v1" || version == "v2" {
		prefix = rest
	}
	return strings.TrimSuffix(canonicalHost(host)+"/"+prefix, "/")
}

// covers applies Kubernetes' rule: the same port, a host that matches part by part, and a prefix of the path.
func covers(scope, repository string) bool {
	split := func(text string) (labels []string, port, rest string) {
		host, rest, _ := strings.Cut(text, "/")
		host = canonicalHost(host)
		if name, number, err := net.SplitHostPort(host); err == nil {
			host, port = name, number
		}
		return strings.Split(strings.Trim(host, "[]"), "."), port, rest
	}
	globs, wantPort, prefix := split(scope)
	labels, port, rest := split(repository)
	return port == wantPort && strings.HasPrefix(rest, prefix) && slices.EqualFunc(globs, labels, func(glob, label string) bool {
		matched, _ := path.Match(glob, label) // a malformed glob matches nothing
		return matched
	})
}

// nodeCredentials returns what the node's Docker config has for a repository, even beside an error.
func nodeCredentials(ctx context.Context, file, repository string) ([]credential, error) {
	data, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("the node's Docker config: %w", err)
	}
	var config dockerConfig
	var ring keyring
	if json.Unmarshal(data, &config) != nil || !ring.add(config, "") {
		err = fmt.Errorf("the node's %s is not a valid Docker config", file)
	}
	found := ring.lookUp(repository)

	host, _, _ := strings.Cut(repository, "/")
	host = canonicalHost(host)
	helper := config.CredsStore
	for key, name := range config.CredHelpers {
		if scopeOf(key) == host {
			helper = name
		}
	}
	if helper == "" {
		return found, err
	}
	helped, helperErr := askHelper(ctx, helper, host)
	return append(helped, found...), errors.Join(err, helperErr)
}

// askHelper speaks Docker's credential helper protocol. Its errors never quote the helper's output.
func askHelper(ctx context.Context, helper, host string) ([]credential, error) {
	if host == dockerHub {
		host = authn.DefaultAuthKey
	}
	ctx, cancel := context.WithTimeout(ctx, helperTimeout)
	defer cancel()
	program := "docker-credential-" + helper
	command := exec.CommandContext(ctx, program, "get")
	command.Stdin, command.WaitDelay = strings.NewReader(host), time.Second
	out, err := command.Output()
	if err != nil {
		if bytes.Contains(out, []byte("credentials not found")) {
			return nil, nil
		}
		return nil, fmt.Errorf("%s: %w", program, cmp.Or(ctx.Err(), err))
	}
	var reply struct{ Username, Secret string }
	switch {
	case json.Unmarshal(out, &reply) != nil:
		return nil, fmt.Errorf("%s did not answer in JSON", program)
	case reply.Secret == "":
		return nil, nil
	case reply.Username == "<token>":
		return []credential{{auth: authn.AuthConfig{IdentityToken: reply.Secret}}}, nil
	default:
		return []credential{{auth: authn.AuthConfig{Username: reply.Username, Password: reply.Secret}}}, nil
	}
}
