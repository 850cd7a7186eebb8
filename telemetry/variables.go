package telemetry

import (
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

// variables reads an environment, and gathers the mistakes in it.
type variables struct {
	environ  map[string]string
	mistakes []error
}

// text returns a value without the white space that env files leave round it.
// An empty variable counts as unset.
func (v *variables) text(name string) string { return strings.TrimSpace(v.environ[name]) }

func (v *variables) refuse(name, format string, args ...any) {
	err := fmt.Errorf("%s: %s", name, fmt.Sprintf(format, args...))
	// A general variable is read once for each signal.
	if !slices.ContainsFunc(v.mistakes, func(known error) bool { return known.Error() == err.Error() }) {
		v.mistakes = append(v.mistakes, err)
	}
}

// choice returns one of allowed, or "" if the variable is unset or wrong.
func (v *variables) choice(name string, allowed ...string) string {
	value := strings.ToLower(v.text(name))
	if value != "" && !slices.Contains(allowed, value) {
		v.refuse(name, "%q is not supported; use one of %s", v.text(name), strings.Join(allowed, ", "))
		return ""
	}
	return value
}

func (v *variables) flag(name string) bool { return v.choice(name, "true", "false") == "true" }

func (v *variables) count(name string, unset int) int {
	return v.number(name, unset, 1_000_000, "a whole number")
}

func (v *variables) millis(name string, unset time.Duration) time.Duration {
	const day = 24 * 60 * 60 * 1000
	return time.Duration(v.number(name, int(unset.Milliseconds()), day, "a whole number of milliseconds")) * time.Millisecond
}

func (v *variables) number(name string, unset, most int, what string) int {
	if v.text(name) == "" {
		return unset
	}
	n, err := strconv.Atoi(v.text(name))
	if err != nil || n < 1 || n > most {
		v.refuse(name, "%q is not %s from 1 to %d", v.text(name), what, most)
		return unset
	}
	return n
}

// pairs reads "key=value,key=value" with percent-encoded values. Its mistakes
// quote nothing, as the text may be a credential.
func (v *variables) pairs(name string) map[string]string {
	pairs := map[string]string{}
	for i, pair := range strings.Split(v.text(name), ",") {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		key, encoded, found := strings.Cut(pair, "=")
		value, err := url.PathUnescape(strings.TrimSpace(encoded))
		switch key = strings.TrimSpace(key); {
		case !found || key == "":
			v.refuse(name, "entry %d is not key=value; write a comma in a value as %%2C", i+1)
		case err != nil:
			v.refuse(name, "entry %d is not percent-encoded; write a percent sign as %%25", i+1)
		default:
			pairs[key] = value
		}
	}
	return pairs
}
