package images

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/slurm/images/squashfs"
)

// sized returns an image of one layer, and that layer's digest.
func sized(t *testing.T, size int) (ggcrv1.Image, string) {
	image := imageOf(t, layer{file("noise", noise(size))})
	manifest, err := image.Manifest()
	must(t, err)
	return image, manifest.Layers[0].Digest.String()
}

func await(t *testing.T, done func() bool) {
	t.Helper()
	must(t, wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return done(), nil }))
}

// holdBack delays a blob until release is closed.
func (r *rig) holdBack(digest string) (release chan struct{}) {
	release = make(chan struct{})
	r.intercept(func(_ http.ResponseWriter, request *http.Request) bool {
		if strings.HasSuffix(request.URL.Path, digest) {
			select {
			case <-release:
			case <-request.Context().Done():
			}
		}
		return false
	})
	return release
}

func TestADigestIsPulledOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1<<30)
	image, blob := sized(t, 100)
	names := []string{"app:1", "app:2", "copy:1"}
	release := r.holdBack(blob)
	var pulls errgroup.Group
	for _, name := range names {
		r.push(name, image)
		pulls.Go(func() error {
			_, err := r.Get(t.Context(), r.request(name, ""))
			return err
		})
	}
	await(t, func() bool { return r.builds.Waiters() == len(names) })
	close(release)
	must(t, pulls.Wait())
	first := r.get("app:1", v1.PullAlways)
	r.wantFiles(2)
	if list := r.List(); r.seen(blob) != 1 || len(list) != 1 || len(list[0].Names) != 5 || list[0].Names[0] != first.ID {
		t.Errorf("%d downloads gave %v", r.seen(blob), list)
	}

	moved, _ := sized(t, 100)
	r.push("app:1", moved)
	second := r.get("app:1", v1.PullAlways)
	r.restart()
	r.intercept(nil)
	if r.get("app:2", "").File != first.File || r.get("app:1", "").File != second.File || first.File == second.File || r.seen("") > 0 {
		t.Errorf("after a restart a tag is wrong, or took %d requests", r.seen(""))
	}
}

func TestAPrivateImageNeedsASecretEvenIfCached(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1<<30)
	secret := func(uid types.UID, password string) *v1.Secret {
		return &v1.Secret{ObjectMeta: metav1.ObjectMeta{UID: uid}, Type: v1.SecretTypeDockerConfigJson, Data: map[string][]byte{
			v1.DockerConfigJsonKey: fmt.Appendf(nil, `{"auths": {%q: {"username": "u", "password": %q}}}`, r.host, password),
		}}
	}
	image, blob := sized(t, 100)
	for _, name := range []string{"private", "borrower", "owner"} {
		r.push(name, image)
	}
	pulled := r.get("private", "", secret("a", password))
	r.get("private", v1.PullNever, secret("copy", password))
	saved, err := os.ReadFile(strings.TrimSuffix(pulled.File, fileSuffix) + recordSuffix)
	must(t, err)
	if !regexp.MustCompile(`"grants":\{"[^"]+":\["secret:a"\]\}`).Match(saved) || strings.Contains(string(saved), password) {
		t.Errorf("the record has more than the Secret's UID: %s", saved)
	}

	r.restart()
	r.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		lacks := request.URL.Path == "/v2/borrower/blobs/"+blob
		if lacks {
			http.NotFound(w, request)
		}
		return lacks
	})
	r.get("private", v1.PullNever, secret("a", password))
	r.refuses("private", v1.PullNever, "not present")
	r.refuses("private", "", "401", secret("b", "wrong"))
	r.get("private", "", secret("copy", password))
	r.refuses("borrower", "", "404")
	r.get("owner", "")
	if r.seen("/private/blobs/"+blob) > 0 {
		t.Error("the layer was downloaded again")
	}
	r.wantFiles(2)
}

func TestTheLeastRecentlyUsedGoesFirst(t *testing.T) {
	t.Parallel()
	const unit = 1 << 20
	r := newRig(t, 3*unit+unit/2)
	blobs := map[string]string{}
	for name, size := range map[string]int{"a": unit, "b": unit, "c": unit, "d": unit, "e": unit, "large": 3 * unit, "huge": 5 * unit} {
		image, blob := sized(t, size)
		r.push(name, image)
		blobs[name] = blob
	}
	wantCached := func(want ...string) {
		t.Helper()
		var got []string
		for _, image := range r.List() {
			got = append(got, strings.TrimSuffix(filepath.Base(image.Names[1]), ":latest"))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Errorf("the cache has %v, want %v", got, want)
		}
		r.wantFiles(2 * len(want))
	}
	r.inUse = []string{r.get("a", "").File}
	for _, name := range []string{"b", "c", "b"} {
		r.get(name, "")
	}
	r.restart()
	r.refuses("huge", "", "it needs 3.8Mi or more, VKUBELET_SLURM_IMAGE_CACHE_SIZE is 3.5Mi, and other pods' images take 1.0Mi")
	wantCached("a", "b", "c")
	r.get("d", "")
	wantCached("a", "b", "d")

	// What Get has just returned is not in use yet, and stays all the same.
	r.handOverTime = time.Hour
	ctx, cancel := context.WithCancel(t.Context())
	inUse, asked := r.options.InUse, 0
	r.options.InUse = func() []string {
		if asked++; asked == 2 { // The first time is before the download.
			cancel()
		}
		return inUse()
	}
	if _, err := r.Get(ctx, r.request("e", "")); !errors.Is(err, context.Canceled) {
		t.Errorf("the pull did not wait: %v", err)
	}
	await(t, func() bool { return len(r.slots) == 0 })
	wantCached("a", "b", "d")

	r.handOverTime = 0
	for range 2 {
		r.refuses("large", "", "no space left for the image in the cache")
	}
	if r.seen(blobs["huge"]) > 0 || r.seen(blobs["large"]) != 1 {
		t.Errorf("images that cannot fit were downloaded %d and %d times", r.seen(blobs["huge"]), r.seen(blobs["large"]))
	}
	r.inUse = nil
	r.get("large", "")
	wantCached("large")
}

func TestWhatIsDamagedOrPurgedIsPulledAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1<<30)
	image, _ := sized(t, 10_000)
	r.push("app", image)
	path := r.get("app", "").File
	record := strings.TrimSuffix(path, fileSuffix) + recordSuffix
	for name, damage := range map[string]func() error{
		"file purged":   func() error { return os.Remove(path) },
		"folder purged": func() error { return os.RemoveAll(r.node.Images()) },
		"cut short":     func() error { return os.Truncate(path, 4096) },
		"emptied":       func() error { return os.Truncate(path, 0) },
		"record purged": func() error { return os.Remove(record) },
		"bad record":    func() error { return os.WriteFile(record, []byte("{}"), 0o600) },
	} {
		for _, restarts := range []bool{false, true} {
			must(t, damage())
			if restarts {
				r.restart()
			}
			if got := r.get("app", ""); got.User != "app" || squashfs.Check(got.File) != nil {
				t.Errorf("%s: got %+v", name, got)
			}
			r.wantFiles(2)
		}
	}
}

func TestTwoAgentsMayOverlap(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1<<30)
	must(t, os.WriteFile(filepath.Join(r.node.Images(), draftPrefix+"pull-crashed"), nil, 0o600))
	deposed := r.Cache
	r.restart()
	r.wantFiles(0)

	image, blob := sized(t, 100)
	r.push("app", image)
	release := r.holdBack(blob)
	var late errgroup.Group
	late.Go(func() error {
		_, err := deposed.Get(t.Context(), r.request("app", ""))
		return err
	})
	await(t, func() bool { return r.seen(blob) == 1 })
	r.intercept(nil)
	path := r.get("app", "").File
	before, err := os.Stat(path)
	must(t, err)
	close(release)
	must(t, late.Wait())
	if after, err := os.Stat(path); err != nil || !os.SameFile(before, after) {
		t.Errorf("the file that a job may have open was replaced: %v", err)
	}
	r.wantFiles(2)
}
