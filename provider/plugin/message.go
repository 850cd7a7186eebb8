package plugin

import (
	"errors"
	"regexp"
	"strings"
	"unicode"

	v1 "k8s.io/api/core/v1"
)

const (
	maxMessage = 1024
	withheld   = "the plugin's text is withheld, as it may quote the pod's Secrets or service-account token: see the plugin's log"
)

var reasonPattern = regexp.MustCompile(`^[A-Z][A-Za-z]{0,63}$`)

// hasSecrets reports whether the plugin gets a Secret or a token with the pod.
func hasSecrets(pod *v1.Pod) bool {
	secrets, tokens := confidential(pod)
	return len(secrets)+len(tokens) > 0
}

// quote makes a plugin's text fit for a status, an event or the log. It withholds all
// text about a pod that has secrets, since a plugin may print them in any encoding.
func quote(text string, withhold bool) string {
	words := strings.FieldsFunc(text[:min(len(text), maxErrorText)], func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) })
	if withhold && len(words) > 0 {
		return withheld
	}
	text = strings.Join(words, " ")
	return strings.ToValidUTF8(text[:min(len(text), maxMessage)], "")
}

// describe returns the error's message, followed by the plugin's text if there is any.
func describe(err error, withhold bool) string {
	if answer, ok := errors.AsType[*answerError](err); ok {
		if text := quote(answer.text, withhold); text != "" {
			return err.Error() + " (" + text + ")"
		}
	}
	return quote(err.Error(), false)
}

// reasonAndMessage returns a reason in Kubernetes' form, since some plugins give a sentence or nothing.
func reasonAndMessage(reason, message, defaultReason string, withhold bool) (string, string) {
	if !reasonPattern.MatchString(reason) {
		return defaultReason, quote(reason+" "+message, withhold)
	}
	return reason, quote(message, withhold)
}
