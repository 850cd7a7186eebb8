package plugin

import (
	"errors"
	"regexp"
	"strings"
	"unicode"
)

const (
	maxMessage = 1024
	redacted   = "[redacted]"
	withheld   = "the plugin's words are withheld, as they may hold the pod's Secrets: see the plugin's log"
)

var (
	// tokenPattern finds a token by its length, in whichever encoding.
	tokenPattern  = regexp.MustCompile(`[\w+=-]{48,}`)
	reasonPattern = regexp.MustCompile(`^[A-Z][A-Za-z]{0,63}$`)
)

// quote makes a plugin's text fit for a status, an event or the log. Of a private
// pod none is shown, as the values that were sent are not kept.
func quote(text string, private bool) string {
	words := strings.FieldsFunc(text[:min(len(text), maxErrorText)], func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) })
	if private && len(words) > 0 {
		return withheld
	}
	text = tokenPattern.ReplaceAllString(strings.Join(words, " "), redacted)
	return strings.ToValidUTF8(text[:min(len(text), maxMessage)], "")
}

// describe is the error with what the plugin said.
func describe(err error, private bool) string {
	if answer, ok := errors.AsType[*answerError](err); ok {
		if text := quote(answer.text, private && !answer.masked); text != "" {
			return err.Error() + " (" + text + ")"
		}
	}
	return quote(err.Error(), false)
}

// explain sorts a plugin's reason and message, since some give a sentence as the reason.
func explain(reason, message, usual string, private bool) (string, string) {
	if !reasonPattern.MatchString(reason) {
		reason, message = usual, reason+" "+message
	}
	return reason, quote(message, private)
}
