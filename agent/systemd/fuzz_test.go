package systemd

import (
	"strings"
	"testing"
)

// FuzzEnvFile puts an assignment after any text, and reads it back.
func FuzzEnvFile(f *testing.F) {
	f.Add("# note \\\nexport A=1\r\nB = 'x' \\\n y", "a=b #c", true)
	f.Add("\uFEFFA=1\n;x", `"quoted"`, false)
	f.Add(`A=two\\`, "x", true)
	f.Fuzz(func(t *testing.T, before, value string, finalNewline bool) {
		if strings.ContainsAny(value, "\r\n") || strings.HasSuffix(value, `\`) {
			value = strings.NewReplacer("\r", "", "\n", "", `\`, "").Replace(value)
		}
		// The empty line ends a continued one.
		text := before + "\n\n\nLAST=" + value
		if finalNewline {
			text += "\n"
		}
		environ, complaints := ParseEnvFile(text)
		if got, set := environ["LAST"]; !set || got != strings.TrimSpace(value) {
			t.Errorf("%q gives LAST=%q", text, got)
		}
		if _, earlier := ParseEnvFile(before + "\n\n\n"); len(earlier) != len(complaints) {
			t.Errorf("a good line changed the complaints from %q to %q", earlier, complaints)
		}
		for name, value := range environ {
			if name == "" || strings.ContainsAny(name, " \t=#") || strings.ContainsAny(value, "\r\n") {
				t.Errorf("%q gives %q=%q", text, name, value)
			}
		}
	})
}
