package agent

import (
	"encoding/hex"
	"errors"
	"regexp"
	"strings"
)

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

// hideTokens is for a token that was pasted into another variable.
func hideTokens(text string) string {
	return regexp.MustCompile(`(?i)\b`+tokenPattern+`\b`).ReplaceAllString(text, "$1.***")
}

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
