//go:build linux

package image

import (
	"archive/tar"
	"bytes"
	"io"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// FuzzEntryFilter checks that whatever passes the filter is in the tree and paid for. It unpacks nothing.
func FuzzEntryFilter(f *testing.F) {
	f.Add("a/b", "", "user.x", byte(tar.TypeReg))
	f.Add("/../a/.wh..", "", "trusted.overlay.opaque", byte(tar.TypeDir))
	f.Add("a", "../../b", "security.selinux", byte(tar.TypeLink))
	tree := f.TempDir()
	f.Fuzz(func(t *testing.T, name, target, xattr string, kind byte) {
		var layer bytes.Buffer
		w, header := tar.NewWriter(&layer), special(kind, name, target).with(xattr, "y").Header
		if w.WriteHeader(&header) != nil || w.Close() != nil {
			return
		}
		var spent int64
		spend := func(bytes int64) error {
			spent += bytes
			return nil
		}
		filtered, _ := io.ReadAll(&entryFilter{in: tar.NewReader(&layer), tree: tree, spend: spend, reserve: func(Space) error { return nil }, implied: map[string]bool{}})
		out, err := tar.NewReader(bytes.NewReader(filtered)).Next()
		if err != nil {
			return
		}
		if !filepath.IsLocal(out.Name) || out.Typeflag == tar.TypeLink && !filepath.IsLocal(out.Linkname) ||
			spent != int64(strings.Count(out.Name, "/")+1)*registry.EntryCost {
			t.Errorf("%+v passed for %d bytes", out, spent)
		}
		for key := range out.PAXRecords {
			if strings.HasPrefix(key, paxXattr+"trusted.overlay.") || strings.HasPrefix(key, paxXattr+"user.overlay.") {
				t.Errorf("%s passed", key)
			}
		}
	})
}
