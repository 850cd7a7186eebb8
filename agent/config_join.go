package agent

import (
	"encoding/hex"
	"errors"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/kube/join"
)

const orJoin = "name a kubeconfig, or join with VKUBELET_SERVER, VKUBELET_TOKEN and VKUBELET_CA_CERT_HASH"

// errConflict is for two variables that are each right on their own.
var errConflict = errors.New("unset one of them")

func (c *Config) pkiDir() string { return filepath.Join(string(c.StateDir), "pki") }

// loadJoining reports whether the credentials are a matter of joining, now or earlier.
func (l *loader) loadJoining() bool {
	const tokenVar, hashVar, fileVar = "VKUBELET_TOKEN", "VKUBELET_CA_CERT_HASH", "VKUBELET_BOOTSTRAP_KUBECONFIG"
	c := &l.config
	given := func(name string) bool { return l.setting(name).value != "" }
	switch {
	case given("KUBECONFIG") && (given(tokenVar) || given(fileVar)):
		l.refuse("KUBECONFIG", "a node that joins through %s or %s gets credentials of its own, so %w", tokenVar, fileVar, errConflict)
		return true
	case given("KUBECONFIG"):
		return false
	case given(tokenVar) && given(fileVar):
		l.refuse(fileVar, "%s is another way to join, so %w", tokenVar, errConflict)
		return true
	}

	settings := &join.Settings{
		Dir: c.pkiDir(), NodeName: c.NodeName, Server: string(c.Server),
		Token: string(c.Token), CAHashes: c.CACertHashes, BootstrapKubeconfig: string(c.BootstrapKubeconfig),
	}
	if !given(tokenVar) && !given(hashVar) && !given(fileVar) && (c.StateDir == "" || !settings.HasJoined()) {
		return false
	}
	c.joining = settings
	var problems []*join.SettingError
	c.credentials, problems = settings.Load()
	// What follows from a value that is wrong in itself would only mislead.
	if !slices.ContainsFunc([]string{tokenVar, fileVar, "VKUBELET_NODE_NAME", "VKUBELET_STATE_DIR"}, l.failed) {
		for _, problem := range problems {
			l.setting(problem.Variable).refuse(problem.Err)
		}
	}
	return true
}

const tokenPattern = `([a-z0-9]{6})\.[a-z0-9]{16}`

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
	case !regexp.MustCompile("^" + tokenPattern + "$").MatchString(token):
		return errors.New("not 6 letters or digits, a dot, and 16 more")
	}
	*t = Token(token)
	return nil
}

// String keeps the token out of whatever prints a Config.
func (Token) String() string { return hidden }

// CAHashes each have the form sha256:<lower-case hexadecimal>.
type CAHashes []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (h *CAHashes) UnmarshalText(text []byte) (err error) {
	*h, err = parseList(text, func(item string) (string, error) {
		digits := strings.TrimPrefix(strings.ToLower(item), "sha256:")
		if sum, err := hex.DecodeString(digits); err != nil || len(sum) != 32 {
			return "", errors.New("not a SHA-256 hash")
		}
		return "sha256:" + digits, nil
	})
	return err
}
