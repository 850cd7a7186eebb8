//go:build linux

package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

func FuzzFiles(f *testing.F) {
	f.Add("total_inactive_file 9\ninactive_file_x 8", uint64(7))
	f.Add("inactive_file 3\ninactive_file 4", uint64(9223372036854771712))
	f.Add("", uint64(1<<63))
	path := filepath.Join(f.TempDir(), "file")
	f.Fuzz(func(t *testing.T, others string, value uint64) {
		write := func(text string) {
			if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		text := fmt.Sprintf("anon 1\n%s\ninactive_file %d\n", others, value)
		write(text)
		for line := range strings.SplitSeq(text, "\n") {
			if word, found := strings.CutPrefix(line, "inactive_file "); found {
				want, bad := strconv.ParseUint(word, 10, 64)
				if got, err := readKeys(path, "inactive_file", "anon"); (err == nil) != (bad == nil) || err == nil && (got[0] != want || got[1] != 1) {
					t.Errorf("%q gives %v, %v", text, got, err)
				}
				break
			}
		}

		write(fmt.Sprintf("%d %s\n", value, others))
		got, err := readNumber(path)
		switch {
		case value >= 1<<63 && err != nil:
		case value < 1<<63 && err == nil && uint64(got) == value:
		case value >= 1<<63-uint64(os.Getpagesize()) && got == unlimited:
		default:
			t.Errorf("%d was read as %d, %v", value, got, err)
		}
	})
}
