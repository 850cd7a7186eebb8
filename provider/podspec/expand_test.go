package podspec

import (
	"regexp"
	"strings"
	"testing"
)

func sampleLookup(name string) (string, bool) {
	value, known := map[string]string{"A": "1", "B": "$(A)", "EMPTY": ""}[name]
	return value, known
}

func TestExpand(t *testing.T) {
	for text, want := range map[string]string{
		"":             "",
		"x$(A)y$(A)":   "x1y1",
		"$(B)":         "$(A)",
		"[$(EMPTY)]":   "[]",
		"$(C) $()":     "$(C) $()",
		"$$(A) $$$(A)": "$(A) $1",
		"$$ $A ${A} $": "$ $A ${A} $",
		"$(A":          "$(A",
		"$(A) $(A $$":  "1 $(A $",
		"$(x$(A))":     "$(x$(A))",
		"$($$)":        "$($$)",
		"$é\xff$(A)":   "$é\xff1",
		") $(":         ") $(",
	} {
		equal(t, want, Expand(text, sampleLookup))
	}
}

func FuzzExpand(f *testing.F) {
	for _, seed := range []string{"$(A)$$(B)$(C)", "$($(A)", ")$(", "$$$"} {
		f.Add(seed)
	}
	reference := regexp.MustCompile(`\$\$|\$\([^)]*\)`)
	f.Fuzz(func(t *testing.T, text string) {
		equal(t, text, Expand(strings.ReplaceAll(text, "$", "$$"), sampleLookup))
		want := reference.ReplaceAllStringFunc(text, func(match string) string {
			if match == "$$" {
				return "$"
			}
			if value, known := sampleLookup(match[2 : len(match)-1]); known {
				return value
			}
			return match
		})
		equal(t, want, Expand(text, sampleLookup))
	})
}

func equal(t *testing.T, want, got string) {
	t.Helper()
	if got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
