//go:build linux

package image

import (
	"encoding/json"
	"net/http"
	"os"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// guardPrivate asks a password for the repository private. The repository
// borrower names its layer, but does not have it.
func guardPrivate(l testLayer) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path == "/v2/borrower/blobs/"+digestOf(l.blob).String() {
			http.NotFound(w, r)
			return true
		}
		return (r.URL.Path == "/v2/" || strings.HasPrefix(r.URL.Path, "/v2/private/")) && needPassword(w, r)
	}
}

func TestAPrivateLayerMustComeFromEachRepository(t *testing.T) {
	for name, meanwhile := range map[string]func(*testing.T, *testStore) *testStore{
		"same agent": func(_ *testing.T, s *testStore) *testStore { return s },
		"restart":    func(t *testing.T, s *testStore) *testStore { return openStore(t, s.dir, Options{}) },
		"first release's catalog": func(t *testing.T, s *testStore) *testStore {
			var fields map[string]json.RawMessage
			must(t, json.Unmarshal(encode(t, s.catalog), &fields))
			delete(fields, "Layers")
			must(t, os.WriteFile(s.path(namesFile), encode(t, fields), 0o600))
			return openStore(t, s.dir, Options{})
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, s := plainRegistry(t), newStore(t, Options{})
			private, public := layerOf(file("f", "private")), layerOf(file("g", "public"))
			// All three are one image, with one digest.
			for _, repository := range []string{"private", "borrower", "owner"} {
				r.pushConfig(repository, `"os": "linux"`, private)
			}
			r.push("base", public)
			r.push("derived", public)
			r.intercept(guardPrivate(private))
			login := secret("a", auths(r.host, "good"))
			id := s.mount("private", r.host+"/private", "", login).ImageID
			s.mount("base", r.host+"/base", "")

			s = meanwhile(t, s)
			r.intercept(guardPrivate(private))
			s.refuses(r.host+"/borrower", "", registry.ReasonPull, "404")
			s.refuses(strings.Replace(id, "/private@", "/borrower@", 1), "", registry.ReasonPull, "404")
			s.refuses(r.host+"/borrower", "", registry.ReasonPull, "404", secret("b", auths(r.host, "good too")))

			r.intercept(guardPrivate(private))
			r.push("private", private, layerOf(file("h", "next version")))
			s.mount("private", r.host+"/private", v1.PullAlways, login)
			s.mount("derived", r.host+"/derived", "")
			if again := append(r.seen(digestOf(private.blob).Hex), r.seen(digestOf(public.blob).Hex)...); len(again) > 0 {
				t.Errorf("layers were downloaded again: %q", again)
			}
			wantFile(t, s.mount("owner", r.host+"/owner", ""), "f", "private")
		})
	}
}

func TestAPrivateDownloadInFlightIsNotShared(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	l := layerOf(file("f", "private"))
	r.push("private", l)
	r.push("borrower", l)
	release := make(chan struct{})
	r.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		if request.URL.Path == "/v2/private/blobs/"+digestOf(l.blob).String() {
			<-release
		}
		return guardPrivate(l)(w, request)
	})
	done := make(chan error)
	go func() {
		_, err := s.try(t.Context(), "private", r.host+"/private", "", secret("a", auths(r.host, "good")))
		done <- err
	}()
	waitFor(t, "the download", func() bool { return len(r.seen(digestOf(l.blob).Hex)) == 1 })
	borrowed := s.start(t.Context(), "borrower", r.host+"/borrower")
	waitFor(t, "the second pull", func() bool { return len(borrowed) == 1 || s.downloads.Waiters() == 2 })
	close(release)
	must(t, <-done)
	if <-borrowed == nil {
		t.Error("the borrower got the layer")
	}
}
