//go:build linux

package image

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

func TestDamageCostsNoRunningContainerItsFiles(t *testing.T) {
	r := plainRegistry(t)
	l := layerOf(file("dir/f", "private"))
	r.push("private", l)
	r.push("borrower", l)
	r.intercept(guardPrivate(l))
	name, login := r.host+"/private", secret("a", auths(r.host, "good"))

	write := func(text string) func(string) error {
		return func(path string) error { return errors.Join(os.Remove(path), os.WriteFile(path, []byte(text), 0o600)) }
	}
	for _, pattern := range []string{namesFile, "layers/*/" + metadataFile, "images/*/" + metadataFile, "runs/*/" + pinLink, tmpDir} {
		for how, damage := range map[string]func(string) error{
			"missing": os.Remove, "cut": write(`{"Na`), "null": write("null"), "mistyped": write(`{"Names":1,"Bytes":"","Size":""}`),
			"folder": func(path string) error { return errors.Join(os.Remove(path), os.MkdirAll(path+"/x", 0o700)) },
		} {
			t.Run(pattern+" "+how, func(t *testing.T) {
				s := newStore(t, Options{})
				running := s.mount("running", name, "", login)
				found, err := filepath.Glob(s.path(pattern))
				must(t, err)
				must(t, damage(found[0]))

				// The second agent finds a fresh copy of the image.
				for range 2 {
					s = openStore(t, s.dir, Options{})
					s.collect(math.MaxInt64)
					s.refuses(name, v1.PullIfNotPresent, registry.ReasonPull, "401")
					s.refuses(r.host+"/borrower", "", registry.ReasonPull, "404")
					wantFile(t, s.mount("new", name, "", login), "dir/f", "private")
					must(t, s.Unmount("new"))
				}
				s.collect(math.MaxInt64)
				wantFile(t, running, "dir/f", "private")

				must(t, s.Unmount("running"))
				s.collect(math.MaxInt64)
				if left := s.count(layersDir) + s.count(imagesDir) + s.count(tmpDir); left > 0 {
					t.Errorf("%d folders are left", left)
				}
			})
		}
	}
}
