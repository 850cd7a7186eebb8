package setting

import (
	"fmt"
	"regexp"
	"strings"
)

// Hidden is shown in place of a secret.
const Hidden = "(hidden)"

// tokenPattern matches a bootstrap token, and captures its public part.
const tokenPattern = `([a-z0-9]{6})\.[a-z0-9]{16}`

// Quote quotes a value for a message, without what may be a secret.
func Quote(value string) string {
	if looksLikeContent(value) {
		return fmt.Sprintf("(%d bytes, not shown)", len(value))
	}
	return fmt.Sprintf("%q", Redact(value))
}

// Redact cuts out passwords, queries and tokens.
func Redact(value string) string {
	if at := strings.LastIndex(value, "@"); at >= 0 && strings.Contains(value, ":") {
		value = "***" + value[at:]
	}
	if address, _, ok := strings.Cut(value, "?"); ok && strings.Contains(address, ":") {
		value = address + "?***"
	}
	if command, _, ok := strings.Cut(value, "--token"); ok { // pasted from `kubeadm join`
		value = command + "***"
	}
	return HideTokens(value)
}

// looksLikeContent spots a kubeconfig or a key, plain or in base64, given in place of its path.
func looksLikeContent(value string) bool {
	return strings.Contains(value, "\n") || strings.HasPrefix(value, "{") || strings.HasPrefix(value, "-----") ||
		len(value) > 255 && !strings.HasPrefix(value, "/")
}

// HideTokens masks bootstrap tokens, which may have been pasted into any variable.
func HideTokens(text string) string {
	return regexp.MustCompile(`(?i)\b`+tokenPattern+`\b`).ReplaceAllString(text, "$1.***")
}

// hidePasswords masks the user and password of each URL in the text.
func hidePasswords(text string) string {
	return regexp.MustCompile(`://[^/@]*@`).ReplaceAllString(text, "://***@")
}
