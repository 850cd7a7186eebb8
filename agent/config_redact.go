package agent

import (
	"fmt"
	"regexp"
	"strings"
)

// show quotes a value for a message, without what may be a secret.
func show(value string) string {
	if looksLikeContent(value) {
		return fmt.Sprintf("(%d bytes, not shown)", len(value))
	}
	return fmt.Sprintf("%q", redact(value))
}

// redact cuts out passwords, queries and tokens.
func redact(value string) string {
	if at := strings.LastIndex(value, "@"); at >= 0 && strings.Contains(value, ":") {
		value = "***" + value[at:]
	}
	if address, _, ok := strings.Cut(value, "?"); ok && strings.Contains(address, ":") {
		value = address + "?***"
	}
	if command, _, ok := strings.Cut(value, "--token"); ok { // pasted from `kubeadm join`
		value = command + "***"
	}
	return hideTokens(value)
}

// looksLikeContent spots a kubeconfig or a key, plain or in base64, given in place of its path.
func looksLikeContent(value string) bool {
	return strings.Contains(value, "\n") || strings.HasPrefix(value, "{") || strings.HasPrefix(value, "-----") ||
		len(value) > 255 && !strings.HasPrefix(value, "/")
}

// hideTokens is for a token that was pasted into another variable.
func hideTokens(text string) string {
	return regexp.MustCompile(`(?i)\b`+tokenPattern+`\b`).ReplaceAllString(text, "$1.***")
}
