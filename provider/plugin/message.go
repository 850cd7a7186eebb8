package plugin

import (
	"errors"
	"strings"
	"unicode"

	v1 "k8s.io/api/core/v1"
)

// textLimit is how many bytes of a plugin's text about a pod may be shown. A plugin may quote
// what it was sent, in any encoding, so the limit depends on what that was.
type textLimit int

const (
	// noText is for a pod with a Secret, whose value may be of any length.
	noText textLimit = 0
	// shortText is for a pod with a service-account token. The secret part of a token is its signature,
	// which follows more than 400 bytes of header and claims, so a quote is cut off before it.
	shortText textLimit = 400
	fullText  textLimit = 1024
)

const (
	withheld = "the plugin's text is withheld, as it may quote the pod's Secrets: see the plugin's log"
	redacted = "[redacted]"
	// minTokenPart is less than the length of any signature.
	minTokenPart = 48
	maxReason    = 64

	letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
)

func textLimitOf(pod *v1.Pod) textLimit {
	switch secrets, tokens := confidential(pod); {
	case len(secrets) > 0:
		return noText
	case len(tokens) > 0:
		return shortText
	}
	return fullText
}

// quote makes a plugin's text fit for a status, an event or the log.
func quote(text string, limit textLimit) string {
	words := strings.FieldsFunc(text[:min(len(text), maxErrorText)], func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) })
	if limit == noText && len(words) > 0 {
		return withheld
	}
	text = strings.Join(words, " ")
	shown := text[:min(len(text), int(limit))]
	// A plugin may also quote only the end of a token.
	for part := range strings.FieldsFuncSeq(shown, func(r rune) bool { return !strings.ContainsRune(letters+"0123456789+=_-", r) }) {
		if len(part) >= minTokenPart {
			shown = strings.Replace(shown, part, redacted, 1)
		}
	}
	return strings.ToValidUTF8(shown, "")
}

// describe returns the error's message, followed by the plugin's text if there is any.
func describe(err error, limit textLimit) string {
	if answer, ok := errors.AsType[*answerError](err); ok {
		if text := quote(answer.text, limit); text != "" {
			return err.Error() + " (" + text + ")"
		}
	}
	return quote(err.Error(), fullText)
}

// reasonAndMessage returns a reason in Kubernetes' CamelCase, since some plugins give a sentence or nothing.
func reasonAndMessage(reason, message, defaultReason string, limit textLimit) (string, string) {
	if reason == "" || len(reason) > maxReason || strings.Trim(reason, letters) != "" || !unicode.IsUpper(rune(reason[0])) {
		return defaultReason, quote(reason+" "+message, limit)
	}
	return reason, quote(message, limit)
}
