//go:build linux

package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

func TestPoliciesAndEvents(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	name := r.host + "/app"
	first := r.push("app", layerOf(file("f", "1")))
	s.refuses("Bad Name", "", registry.ReasonInvalidName, "invalid reference format")
	s.refuses(name, v1.PullNever, registry.ReasonNeverPull, "not present")
	s.refuses(name+":none", "", registry.ReasonPull, "MANIFEST_UNKNOWN")
	if got := s.mount("a", name, v1.PullIfNotPresent); got.ImageID != name+"@"+first.Digest.String() || !slices.Equal(got.Config.Cmd, []string{"app"}) {
		t.Errorf("got %+v", got)
	}
	r.intercept(nil)
	_, err := s.Mount(t.Context(), "a", registry.Request{Name: name, Secrets: func(context.Context) []*v1.Secret {
		t.Error("a public image that is present needs no secrets")
		return nil
	}})
	must(t, err)
	s.mount("a", name+":ignored@"+first.Digest.String(), v1.PullNever)
	if seen := r.seen(""); len(seen) > 0 {
		t.Errorf("a present image made requests: %q", seen)
	}
	want := `^true InspectFailed Failed to apply default image tag "Bad Name": couldn't parse image name "Bad Name": .*
true ErrImageNeverPull Container image "\S+/app" is not present with pull policy of Never
false Pulling Pulling image "\S+/app:none"
true Failed Failed to pull image "\S+/app:none": failed to pull and unpack image "\S+/app:none": failed to resolve reference .*
false Pulling Pulling image "\S+/app"
false Pulled Successfully pulled image "\S+/app" in \S+s \(\S+s including waiting\)\. Image size: [1-9]\d+ bytes\.
false Pulled Container image "\S+" already present on machine$`
	if got := strings.Join(s.events, "\n"); !regexp.MustCompile(want).MatchString(got) {
		t.Errorf("events:\n%s", got)
	}

	s.mount("a", name, v1.PullAlways)
	if seen := r.seen("/v2/app/"); len(seen) != 1 || !strings.HasPrefix(seen[0], "HEAD") {
		t.Errorf("an unchanged image cost %q", seen)
	}
	r.push("app", layerOf(file("f", "2")))
	wantFile(t, s.mount("a", name, v1.PullIfNotPresent), "f", "1")
	wantFile(t, s.mount("a", name, v1.PullAlways), "f", "2")
	wantFile(t, s.mount("a", name, v1.PullNever), "f", "2")
	wantFile(t, newStore(t, Options{}).mount("a", name+"@"+first.Digest.String(), ""), "f", "1")
}

func TestIndexes(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	index := ggcrv1.IndexManifest{SchemaVersion: 2}
	for _, platform := range []string{"windows/amd64", "linux/amd64/v3", "linux/amd64", "linux/arm/v6", "linux/arm", "linux/arm64/v8", "unknown/unknown"} {
		d := r.push("app", layerOf(file("platform", platform)))
		d.Platform, _ = ggcrv1.ParsePlatform(platform)
		index.Manifests = append(index.Manifests, d)
	}
	top := r.put(http.MethodPut, "/v2/app/manifests/latest", types.OCIImageIndex, encode(t, index))
	for _, c := range [][3]string{
		{"amd64", "x86_64", "linux/amd64"}, {"arm64", "aarch64", "linux/arm64/v8"},
		{"arm", "armv7l", "linux/arm"}, {"arm", "armv6l", "linux/arm/v6"}, {"arm", "aarch64", "linux/arm"},
	} {
		s := newStore(t, Options{})
		s.registries.Platforms = registry.PlatformsFor(c[0], c[1])
		rootfs := s.mount("run", r.host+"/app", "")
		wantFile(t, rootfs, "platform", c[2])
		if !strings.HasSuffix(rootfs.ImageID, top.Digest.String()) {
			t.Errorf("%s does not name the index", rootfs.ImageID)
		}
	}
	s.registries.Platforms = registry.PlatformsFor("arm", "armv5tel")
	s.refuses(r.host+"/app", "", registry.ReasonPull, "no match for platform in manifest: the node is linux/arm/v5, and the image is for [windows/amd64 ")
}

func onBlob(l testLayer, answer func(http.ResponseWriter, *http.Request) bool) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, r *http.Request) bool {
		return strings.HasSuffix(r.URL.Path, digestOf(l.blob).String()) && answer(w, r)
	}
}

func TestBadContentIsNeverPublished(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	honest := layerOf(file("f", "honest"))
	r.push("honest", honest)
	r.push("liar", testLayer{plain: honest.plain, blob: layerOf(file("f", "poison")).blob})
	s.refuses(r.host+"/liar", "", registry.ReasonPull, "but the image says")

	retimed := bytes.Clone(honest.blob)
	retimed[4]++ // gzip's time stamp: the content is as it should be
	for refusal, blob := range map[string][]byte{
		"checksum": retimed, "after reading 30 bytes": honest.blob[:30], "larger than": slices.Concat(honest.blob, honest.blob),
	} {
		r.intercept(onBlob(honest, func(w http.ResponseWriter, _ *http.Request) bool { _, _ = w.Write(blob); return true }))
		s.refuses(r.host+"/honest", "", registry.ReasonPull, refusal)
	}
	if n := s.count(layersDir) + s.count(imagesDir) + s.count(tmpDir) + s.count(runsDir); n != 0 {
		t.Errorf("failed pulls left %d entries", n)
	}
	r.intercept(nil)
	wantFile(t, s.mount("run", r.host+"/honest", ""), "f", "honest")
}

func TestOnlyLackOfProgressTimesOut(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	l := layerOf(file("f", "x"))
	r.push("app", l)
	s.registries.StallTimeout = 500 * time.Millisecond
	r.intercept(func(_ http.ResponseWriter, r *http.Request) bool { <-r.Context().Done(); return true })
	s.refuses(r.host+"/app", "", registry.ReasonPull, "sent nothing for 500ms")
	r.intercept(onBlob(l, func(w http.ResponseWriter, r *http.Request) bool {
		_, _ = w.Write(l.blob[:30])
		w.(http.Flusher).Flush()
		<-r.Context().Done()
		return true
	}))
	s.refuses(r.host+"/app", "", registry.ReasonPull, "sent nothing for 500ms")

	r.intercept(onBlob(l, func(w http.ResponseWriter, _ *http.Request) bool {
		for part := range slices.Chunk(l.blob, 1) {
			_, _ = w.Write(part)
			w.(http.Flusher).Flush()
			time.Sleep(3 * s.registries.StallTimeout / 2 / time.Duration(len(l.blob)))
		}
		return true
	}))
	wantFile(t, s.mount("run", r.host+"/app", ""), "f", "x")
}

func (s *testStore) start(ctx context.Context, id, name string) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := s.try(ctx, id, name, "")
		done <- err
	}()
	return done
}

// holdBack delays a layer until release is closed.
func holdBack(r *testRegistry, l testLayer) (release chan struct{}) {
	release = make(chan struct{})
	r.intercept(onBlob(l, func(_ http.ResponseWriter, r *http.Request) bool {
		select {
		case <-release:
		case <-r.Context().Done():
		}
		return false
	}))
	return release
}

func TestConcurrentPullsAreOne(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	l := layerOf(file("f", "x"))
	r.push("app", l)
	r.push("other", l)
	release := holdBack(r, l)
	ctx, cancel := context.WithCancel(t.Context())
	first := s.start(ctx, "first", r.host+"/app")
	waitFor(t, "the download", func() bool { return len(r.seen(digestOf(l.blob).Hex)) == 1 })
	rest := []<-chan error{s.start(t.Context(), "other", r.host+"/other")}
	for i := range 5 {
		rest = append(rest, s.start(t.Context(), strconv.Itoa(i), r.host+"/app"))
	}
	waitFor(t, "all to join", func() bool { return s.puller.Waiters() == 7 && s.downloads.Waiters() == 2 })
	cancel()
	if err := <-first; !errors.Is(err, context.Canceled) {
		t.Errorf("the cancelled one got %v", err)
	}
	close(release)
	for _, done := range rest {
		must(t, <-done)
	}
	if len(r.seen(digestOf(l.blob).Hex)) != 1 || len(r.seen("/app/manifests/")) != 1 {
		t.Errorf("requests: %q", r.seen(""))
	}
}

func TestTheLastWaiterStopsThePull(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	var layers []testLayer
	for i := range 2 * registry.ParallelLayers {
		layers = append(layers, layerOf(file("f", strconv.Itoa(i))))
	}
	r.push("app", layers...)
	r.intercept(func(_ http.ResponseWriter, request *http.Request) bool {
		if slices.ContainsFunc(layers, func(l testLayer) bool { return strings.Contains(request.URL.Path, digestOf(l.blob).Hex) }) {
			<-request.Context().Done()
		}
		return false
	})
	ctx, cancel := context.WithCancel(t.Context())
	done := s.start(ctx, "run", r.host+"/app")
	waitFor(t, "the config and a full set of downloads", func() bool {
		return len(r.seen("/blobs/")) == 1+registry.ParallelLayers && s.downloads.Waiters() == registry.ParallelLayers
	})
	cancel()
	<-done
	waitFor(t, "the downloads to end", func() bool { return len(s.downloadSlots) == 0 && s.count(tmpDir) == 0 })
	if s.count(layersDir) != 0 || len(s.events) != 1 {
		t.Errorf("left %d layers and the events %q", s.count(layersDir), s.events)
	}
}

func TestJoiningALyingPullDoesNotFailAnHonestOne(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	honest := layerOf(file("f", "honest"))
	lie := testLayer{plain: honest.plain, blob: layerOf(file("f", "poison")).blob}
	r.push("honest", honest)
	r.push("liar", lie)
	release := holdBack(r, lie)
	var results []<-chan error
	for i, name := range []string{"liar", "honest"} {
		results = append(results, s.start(t.Context(), name, fmt.Sprintf("%s/%s", r.host, name)))
		waitFor(t, name, func() bool { return s.downloads.Waiters() == i+1 })
	}
	close(release)
	if <-results[0] == nil {
		t.Error("the liar was accepted")
	}
	must(t, <-results[1])
	wantFile(t, s.mount("run", r.host+"/honest", v1.PullNever), "f", "honest")
}
