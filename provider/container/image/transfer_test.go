//go:build linux

package image

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// noise does not compress.
func noise(size int) string {
	data := make([]byte, size)
	rand.Read(data)
	return string(data)
}

// cutWriter drops the connection after some bytes of the body.
type cutWriter struct {
	http.ResponseWriter
	left int
}

func (w *cutWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p[:min(len(p), w.left)])
	if w.left -= n; n < len(p) {
		w.ResponseWriter.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	}
	return n, err
}

func TestACutDownloadResumes(t *testing.T) {
	const piece = 10_000
	content := noise(20*piece + piece/2)
	r, l := plainRegistry(t), layerOf(file("f", content))
	r.push("app", l)
	altered := bytes.Clone(l.blob)
	altered[4]++ // gzip's time stamp
	serve := func(w http.ResponseWriter, request *http.Request, blob []byte, limit int) {
		http.ServeContent(&cutWriter{w, limit}, request, "", time.Time{}, bytes.NewReader(blob))
	}
	for name, c := range map[string]struct {
		answer   func(w http.ResponseWriter, request *http.Request, try int)
		requests int
		refusal  string
	}{
		"with Range": {requests: 21, answer: func(w http.ResponseWriter, request *http.Request, _ int) { serve(w, request, l.blob, piece) }},
		"ignoring Range": {requests: 3, answer: func(w http.ResponseWriter, request *http.Request, try int) {
			request.Header.Del("Range")
			serve(w, request, l.blob, try*10*piece)
		}},
		"refusing Range": {requests: 3, answer: func(w http.ResponseWriter, request *http.Request, try int) {
			if request.Header.Get("Range") != "" {
				w.WriteHeader(http.StatusRequestedRangeNotSatisfiable)
				return
			}
			serve(w, request, l.blob, try*10*piece)
		}},
		"no progress": {requests: 1 + registry.MaxEmptyTries, refusal: "ended after reading 10000 bytes", answer: func(w http.ResponseWriter, request *http.Request, _ int) {
			request.Header.Del("Range")
			serve(w, request, l.blob, piece)
		}},
		"altered": {requests: 21, refusal: "checksum", answer: func(w http.ResponseWriter, request *http.Request, _ int) { serve(w, request, altered, piece) }},
	} {
		t.Run(name, func(t *testing.T) {
			var tries atomic.Int32
			r.intercept(onBlob(l, func(w http.ResponseWriter, request *http.Request) bool {
				c.answer(w, request, int(tries.Add(1)))
				return true
			}))
			if s := newStore(t, Options{}); c.refusal == "" {
				wantFile(t, s.mount("run", r.host+"/app", ""), "f", content)
			} else {
				s.refuses(r.host+"/app", "", registry.ReasonPull, c.refusal)
			}
			if got := int(tries.Load()); got != c.requests {
				t.Errorf("%d requests, want %d", got, c.requests)
			}
		})
	}
}

func TestABusyRegistryIsAskedAgain(t *testing.T) {
	r, l := plainRegistry(t), layerOf(file("f", "x"))
	r.push("app", l)
	var refused atomic.Bool
	r.intercept(onBlob(l, func(w http.ResponseWriter, _ *http.Request) bool {
		if refused.Swap(true) {
			return false
		}
		w.WriteHeader(http.StatusServiceUnavailable)
		return true
	}))
	newStore(t, Options{}).mount("run", r.host+"/app", "")
}

func TestOnlyTheRegistrysOwnHostMayBePrivate(t *testing.T) {
	r, l := plainRegistry(t), layerOf(file("f", "x"))
	r.push("app", l)
	elsewhere := newRegistry(t, func(server *httptest.Server) {
		listener, err := net.Listen("tcp", "127.0.0.2:0")
		must(t, err)
		server.Listener.Close()
		server.Listener = listener
		server.Start()
	})
	sameHost := plainRegistry(t)
	sameHost.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		if request.URL.Path == "/blob" {
			_, _ = w.Write(l.blob)
		} else if !needPassword(w, request) {
			fmt.Fprint(w, `{"token": "issued"}`)
		}
		return true
	})
	use := func(tokens, blobs *testRegistry) {
		r.intercept(func(w http.ResponseWriter, request *http.Request) bool {
			switch {
			case request.Header.Get("Authorization") != "Bearer issued":
				w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/token",service="test"`, tokens.URL))
				w.WriteHeader(http.StatusUnauthorized)
			case strings.HasSuffix(request.URL.Path, digestOf(l.blob).Hex):
				http.Redirect(w, request, blobs.URL+"/blob", http.StatusTemporaryRedirect)
			default:
				return false
			}
			return true
		})
	}
	name, login := r.host+"/app", secret("a", auths(r.host, "good"))
	use(sameHost, sameHost)
	wantFile(t, newStore(t, Options{}).mount("run", name, "", login), "f", "x")
	newStore(t, Options{}).refuses(name, "", registry.ReasonPull, sameHost.host+"/token")
	use(elsewhere, sameHost)
	newStore(t, Options{}).refuses(name, "", registry.ReasonPull, "is a private", login)
	use(sameHost, elsewhere)
	newStore(t, Options{}).refuses(name, "", registry.ReasonPull, "private address 127.0.0.2 is refused", login)
	if seen := elsewhere.seen(""); len(seen) > 0 {
		t.Errorf("the other address got %q", seen)
	}
}

func TestAStalledImageHoldsUpNoOther(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	var layers []testLayer
	for i := range parallelDownloads {
		layers = append(layers, layerOf(file("f", strconv.Itoa(i))))
	}
	r.push("stalled", layers...)
	r.push("other", layerOf(file("f", "other")))
	r.intercept(func(_ http.ResponseWriter, request *http.Request) bool {
		if slices.ContainsFunc(layers, func(l testLayer) bool { return strings.HasSuffix(request.URL.Path, digestOf(l.blob).Hex) }) {
			<-request.Context().Done()
		}
		return false
	})
	s.start(t.Context(), "stalled", r.host+"/stalled")
	waitFor(t, "the downloads", func() bool { return len(r.seen("/blobs/")) > registry.ParallelLayers })
	done := s.start(t.Context(), "other", r.host+"/other")
	waitFor(t, "the other image", func() bool { return len(done) == 1 })
	must(t, <-done)
}

func TestOtherNamesOfPlatforms(t *testing.T) {
	r := plainRegistry(t)
	image := r.push("app")
	for _, c := range []struct{ arch, machine, offered string }{
		{"amd64", "x86_64", "linux/x86_64"}, {"amd64", "x86_64", "Linux/X86-64/V1"}, {"amd64", "x86_64", "/amd64"},
		{"amd64", "x86_64", "linux/i386"}, {"amd64", "x86_64", ""}, {"arm64", "aarch64", "linux/aarch64/8"},
		{"arm", "armv7l", "linux/armhf"}, {"arm", "armv6l", "linux/armel"},
	} {
		parts := strings.Split(c.offered+"//", "/")
		image.Platform = &ggcrv1.Platform{OS: parts[0], Architecture: parts[1], Variant: parts[2]}
		index := ggcrv1.IndexManifest{SchemaVersion: 2, Manifests: []ggcrv1.Descriptor{image}}
		r.put(http.MethodPut, "/v2/app/manifests/latest", types.OCIImageIndex+"; charset=utf-8", encode(t, index))
		s := newStore(t, Options{})
		s.registries.Platforms = registry.PlatformsFor(c.arch, c.machine)
		if _, err := s.try(t.Context(), "run", r.host+"/app", ""); err != nil {
			t.Errorf("%q on %s: %v", c.offered, c.machine, err)
		}
	}
}

func TestUnusedConfigFieldsMayHoldAnything(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	r.pushConfig("odd", `"os": "Linux", "architecture": "x86_64", "created": "yesterday", "history": [{"created": ""}, 1], "container": {},
		"config": {"Cmd": "run", "Entrypoint": null, "Healthcheck": {"Interval": "30s"}, "Shell": "sh", "Tty": "no", "Labels": {"a": 1},
			"ExposedPorts": ["80"], "Volumes": {"/data": null}, "User": "7"}`)
	got := s.mount("run", r.host+"/odd", "").Config
	if _, hasVolume := got.Volumes["/data"]; !hasVolume || !slices.Equal(got.Cmd, []string{"run"}) || got.Entrypoint != nil || got.User != "7" {
		t.Errorf("got %+v", got)
	}
	r.pushConfig("windows", `"os": "windows"`)
	s.refuses(r.host+"/windows", "", registry.ReasonPull, "is for windows")
}
