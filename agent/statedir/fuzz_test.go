package statedir

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func FuzzFormat(f *testing.F) {
	for _, seed := range []string{"1\n", "2\n", "0", "-1", "", "1 1", "\x00\x00", "18446744073709551617"} {
		f.Add(seed)
	}
	dir, one := f.TempDir(), regexp.MustCompile(`^\+?0*1$`)
	f.Fuzz(func(t *testing.T, content string) {
		if err := os.WriteFile(filepath.Join(dir, formatFile), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		format, err := readFormat(dir)
		if one.MatchString(strings.TrimSpace(content)) {
			if format != 1 || err != nil {
				t.Errorf("%q gives %d, %v", content, format, err)
			}
		} else if err == nil || !strings.Contains(err.Error(), "nothing was changed") {
			t.Errorf("%q gives %d, %v; want a refusal", content, format, err)
		}
	})
}
