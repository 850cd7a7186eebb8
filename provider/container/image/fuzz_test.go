//go:build linux

package image

import (
	"archive/tar"
	"bytes"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func FuzzName(f *testing.F) {
	for _, seed := range []string{"nginx", "index.docker.io/a/b:1", "[::1]:5000/a:t@sha256:" + strings.Repeat("a", 64), "localhost/a", "Host/a", "a//b", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		name, err := parseName(text)
		if err != nil {
			return
		}
		if again, err := parseName(name.String()); again != name || (name.tag == "") == (name.digest == "") || !filepath.IsLocal(name.path) {
			t.Errorf("%q gives %+v, and that %+v, %v", text, name, again, err)
		}
		if !covers(scopeOf("https://"+name.registry+"/v1/"), name.repository()) {
			t.Errorf("a credential for %s does not cover %s", name.registry, name)
		}
	})
}

// FuzzDockerConfig checks that a fault quotes nothing, and that a credential goes only to a host that it names.
func FuzzDockerConfig(f *testing.F) {
	f.Add([]byte(`{"auths":{"https://r.example/v1/":{"auth":"dTpw"},"*.example:5000":{"username":"u","password":"p"}}}`))
	f.Add([]byte(`{"auths":{"r.example.other":{"auth":"dTpw"},"r.example/app":{"auth":"!"},"":{"auth":"dTpw"}}}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		ring := keyringOf([]*v1.Secret{{Type: v1.SecretTypeDockerConfigJson, Data: map[string][]byte{v1.DockerConfigJsonKey: content}}})
		for _, problem := range ring.problems {
			if problem != `pull secret "" is not a valid Docker config` {
				t.Errorf("the fault is %q", problem)
			}
		}
		for _, c := range ring.lookUp("r.example/app") {
			host, prefix, _ := strings.Cut(c.scope, "/")
			if strings.TrimSuffix(host, ":") != "r.example" && !strings.ContainsAny(host, `*?[]\`) || !slices.Contains([]string{"", "a", "ap", "app"}, prefix) {
				t.Errorf("r.example/app gets the credential of %q", c.scope)
			}
		}
	})
}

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
		space := &sizeBudget{limit: 1 << 30}
		filtered, _ := io.ReadAll(&entryFilter{in: tar.NewReader(&layer), tree: tree, spend: space.spend, reserve: func(Space) error { return nil }, implied: map[string]bool{}})
		out, err := tar.NewReader(bytes.NewReader(filtered)).Next()
		if err != nil {
			return
		}
		if !filepath.IsLocal(out.Name) || out.Typeflag == tar.TypeLink && !filepath.IsLocal(out.Linkname) ||
			space.spent != int64(strings.Count(out.Name, "/")+1)*entryCost {
			t.Errorf("%+v passed for %d bytes", out, space.spent)
		}
		for key := range out.PAXRecords {
			if strings.HasPrefix(key, paxXattr+"trusted.overlay.") || strings.HasPrefix(key, paxXattr+"user.overlay.") {
				t.Errorf("%s passed", key)
			}
		}
	})
}
