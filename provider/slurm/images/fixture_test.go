package images

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	ggcrregistry "github.com/google/go-containerregistry/pkg/registry"
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type item struct {
	tar.Header
	body string
}

func file(name, body string) item {
	return item{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(body)), Uid: 7}, body}
}

func folder(name string) item { return special(tar.TypeDir, name, "").mode(0o755) }

func symlink(name, target string) item { return special(tar.TypeSymlink, name, target) }

func special(kind byte, name, target string) item {
	return item{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target, Mode: 0o644}}
}

func (i item) mode(mode int64) item {
	i.Mode = mode
	return i
}

// noise does not compress.
func noise(size int) string {
	data := make([]byte, size)
	rand.Read(data)
	return string(data)
}

type layer []item

// imageOf compresses the layers with gzip and zstd by turns.
func imageOf(t *testing.T, layers ...layer) ggcrv1.Image {
	image, err := mutate.Config(empty.Image, ggcrv1.Config{Cmd: []string{"run"}, User: "app"})
	must(t, err)
	for i, items := range layers {
		var plain bytes.Buffer
		w := tar.NewWriter(&plain)
		for _, item := range items {
			must(t, w.WriteHeader(&item.Header))
			_, err := io.WriteString(w, item.body)
			must(t, err)
		}
		must(t, w.Close())
		packed, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(plain.Bytes())), nil },
			tarball.WithCompression([]compression.Compression{compression.GZip, compression.ZStd}[i%2]))
		must(t, err)
		image, err = mutate.AppendLayers(image, packed)
		must(t, err)
	}
	return image
}

const password = "open-sesame"

// rig is a cache with a real registry, whose repository "private" takes a password.
type rig struct {
	*Cache
	t *testing.T
	// host is what the cache pulls from, and pushHost is the same registry with no hook and no password.
	host, pushHost string

	mu       sync.Mutex
	requests []string
	// hook returns true if it has answered.
	hook  func(http.ResponseWriter, *http.Request) bool
	inUse []string
}

func newRig(t *testing.T, maxSize int64) *rig {
	r := &rig{t: t}
	backend := ggcrregistry.New(ggcrregistry.Logger(log.New(io.Discard, "", 0)))
	back := httptest.NewServer(backend)
	t.Cleanup(back.Close)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		r.mu.Lock()
		r.requests = append(r.requests, request.URL.Path)
		hook := r.hook
		r.mu.Unlock()
		if _, given, _ := request.BasicAuth(); given != password && (request.URL.Path == "/v2/" || strings.HasPrefix(request.URL.Path, "/v2/private/")) {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		} else if hook == nil || !hook(w, request) {
			backend.ServeHTTP(w, request)
		}
	}))
	t.Cleanup(front.Close)
	r.host = front.Listener.Addr().String()
	r.pushHost = back.Listener.Addr().String()
	node, err := spool.Open(t.TempDir(), "cluster", "node")
	must(t, err)
	r.open(node, Options{MaxSize: maxSize, Registry: registry.Options{MaxSize: 1 << 30}, InUse: func() []string {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.inUse
	}})
	return r
}

func (r *rig) open(node spool.Dir, options Options) {
	cache, err := Open(node, options, slog.New(slog.DiscardHandler))
	must(r.t, err)
	cache.handOverTime = 0
	r.Cache = cache
}

func (r *rig) restart() { r.open(r.node, r.options) }

func (r *rig) push(tagged string, image ggcrv1.Image) {
	ref, err := name.ParseReference(r.pushHost + "/" + tagged)
	must(r.t, err)
	must(r.t, remote.Write(ref, image))
}

// intercept also forgets the requests so far.
func (r *rig) intercept(hook func(http.ResponseWriter, *http.Request) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hook = hook
	r.requests = nil
}

func (r *rig) seen(part string) (count int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, path := range r.requests {
		if strings.Contains(path, part) {
			count++
		}
	}
	return count
}

func (r *rig) request(tagged string, policy v1.PullPolicy, secrets ...*v1.Secret) registry.Request {
	return registry.Request{Name: r.host + "/" + tagged, Policy: policy, Secrets: func(context.Context) []*v1.Secret { return secrets }}
}

func (r *rig) get(tagged string, policy v1.PullPolicy, secrets ...*v1.Secret) *spool.Image {
	r.t.Helper()
	image, err := r.Get(r.t.Context(), r.request(tagged, policy, secrets...))
	must(r.t, err)
	return image
}

func (r *rig) refuses(tagged string, policy v1.PullPolicy, text string, secrets ...*v1.Secret) {
	r.t.Helper()
	_, err := r.Get(r.t.Context(), r.request(tagged, policy, secrets...))
	if _, ok := errors.AsType[*registry.Error](err); !ok || !strings.Contains(err.Error(), text) {
		r.t.Errorf("%s gave %v, want a reason and %q", tagged, err, text)
	}
}

func (r *rig) wantFiles(count int) {
	r.t.Helper()
	if files, err := os.ReadDir(r.node.Images()); err != nil || len(files) != count {
		r.t.Errorf("the folder has %v, %v; want %d files", files, err, count)
	}
}

// extract has squashfs-tools unpack an image. It returns the folder, and each path's mode and content.
func extract(t *testing.T, image *spool.Image) (string, map[string]string) {
	t.Helper()
	if _, err := exec.LookPath("unsquashfs"); err != nil {
		if os.Getenv("E2E_REQUIRE_CONTAINERS") != "" {
			t.Fatal(err)
		}
		t.Skip(err)
	}
	root := filepath.Join(t.TempDir(), "root")
	if out, err := exec.CommandContext(t.Context(), "unsquashfs", "-no-progress", "-dest", root, image.File).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	found := map[string]string{}
	must(t, fs.WalkDir(os.DirFS(root), ".", func(path string, entry fs.DirEntry, err error) error {
		must(t, err)
		info, err := entry.Info()
		must(t, err)
		var content string
		switch entry.Type() {
		case fs.ModeSymlink:
			found[path], err = os.Readlink(filepath.Join(root, path))
			return err
		case 0:
			data, err := os.ReadFile(filepath.Join(root, path))
			must(t, err)
			content = " " + string(data)
		}
		found[path] = fmt.Sprint(info.Mode(), content)
		return nil
	}))
	return root, found
}
