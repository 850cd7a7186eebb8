//go:build linux

package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	ggcrregistry "github.com/google/go-containerregistry/pkg/registry"
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// proxyAddress is in the tests' own network namespace. net/http reads the variables only once.
const proxyAddress = "127.0.0.1:3128"

func TestMain(m *testing.M) {
	for name, value := range map[string]string{"HTTPS_PROXY": "http://" + proxyAddress, "HTTP_PROXY": "http://" + proxyAddress, "NO_PROXY": "", "no_proxy": ""} {
		os.Setenv(name, value)
	}
	os.Exit(isolate.Main(m))
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func waitFor(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

type entry struct {
	tar.Header
	body string
}

func file(name, body string) entry {
	return entry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(body))}, body}
}

func folder(name string, mode int64, owner int) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: mode, Uid: owner, Gid: owner}}
}

func special(kind byte, name, target string) entry {
	return entry{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target, Mode: 0o644}}
}

func (e entry) with(xattr, value string) entry {
	e.PAXRecords = map[string]string{paxXattr + xattr: value}
	return e
}

type testLayer struct{ plain, blob []byte }

func layerOf(entries ...entry) testLayer {
	var plain bytes.Buffer
	w := tar.NewWriter(&plain)
	for _, e := range entries {
		if err := w.WriteHeader(&e.Header); err != nil {
			panic(err)
		}
		_, _ = io.WriteString(w, e.body)
	}
	w.Close()
	return compressed(plain.Bytes())
}

func compressed(plain []byte) testLayer {
	var blob bytes.Buffer
	// Under the race detector, the default level takes seconds for each MiB of noise.
	z, _ := gzip.NewWriterLevel(&blob, gzip.BestSpeed)
	_, _ = z.Write(plain)
	z.Close()
	return testLayer{plain, blob.Bytes()}
}

func digestOf(data []byte) ggcrv1.Hash {
	digest, _, _ := ggcrv1.SHA256(bytes.NewReader(data))
	return digest
}

// testRegistry is a real registry behind a hook, which returns true if it has answered.
type testRegistry struct {
	*httptest.Server
	t       testing.TB
	host    string
	backend http.Handler

	mu       sync.Mutex
	hook     func(http.ResponseWriter, *http.Request) bool
	requests []string
}

func newRegistry(t testing.TB, start func(*httptest.Server)) *testRegistry {
	isolate.Need(t)
	quiet := log.New(io.Discard, "", 0)
	r := &testRegistry{t: t, backend: ggcrregistry.New(ggcrregistry.Logger(quiet))}
	r.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		r.mu.Lock()
		r.requests = append(r.requests, request.Method+" "+request.URL.RequestURI()+" "+request.Header.Get("Authorization"))
		hook := r.hook
		r.mu.Unlock()
		if hook == nil || !hook(w, request) {
			r.backend.ServeHTTP(w, request)
		}
	}))
	r.Config.ErrorLog = quiet
	start(r.Server)
	t.Cleanup(r.Close)
	r.host = r.Listener.Addr().String()
	return r
}

func plainRegistry(t testing.TB) *testRegistry { return newRegistry(t, (*httptest.Server).Start) }

func (r *testRegistry) intercept(hook func(http.ResponseWriter, *http.Request) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hook, r.requests = hook, nil
}

// seen returns the requests since the last intercept that contain text.
func (r *testRegistry) seen(text string) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.requests), func(line string) bool { return !strings.Contains(line, text) })
}

func (r *testRegistry) put(method, path string, kind types.MediaType, data []byte) ggcrv1.Descriptor {
	request, reply := httptest.NewRequest(method, path, bytes.NewReader(data)), httptest.NewRecorder()
	request.Header.Set("Content-Type", string(kind))
	if r.backend.ServeHTTP(reply, request); reply.Code != http.StatusCreated {
		r.t.Fatalf("%s %s: %d %s", method, path, reply.Code, reply.Body)
	}
	return ggcrv1.Descriptor{MediaType: kind, Size: int64(len(data)), Digest: digestOf(data)}
}

// push stores an image as repository:latest.
func (r *testRegistry) push(repository string, layers ...testLayer) ggcrv1.Descriptor {
	return r.pushConfig(repository, fmt.Sprintf(`"os": "linux", "config": {"Cmd": [%q]}`, repository), layers...)
}

// pushConfig takes the config's JSON fields, other than rootfs.
func (r *testRegistry) pushConfig(repository, fields string, layers ...testLayer) ggcrv1.Descriptor {
	upload := func(kind types.MediaType, data []byte) ggcrv1.Descriptor {
		return r.put(http.MethodPost, fmt.Sprintf("/v2/%s/blobs/uploads/?digest=%s", repository, digestOf(data)), kind, data)
	}
	var rootfs ggcrv1.RootFS
	manifest := ggcrv1.Manifest{SchemaVersion: 2}
	for _, l := range layers {
		rootfs.DiffIDs = append(rootfs.DiffIDs, digestOf(l.plain))
		manifest.Layers = append(manifest.Layers, upload(types.OCILayer, l.blob))
	}
	manifest.Config = upload(types.OCIConfigJSON, fmt.Appendf(nil, `{%s, "rootfs": %s}`, fields, encode(r.t, rootfs)))
	return r.put(http.MethodPut, "/v2/"+repository+"/manifests/latest", types.OCIManifestSchema1, encode(r.t, manifest))
}

func encode[T any](t testing.TB, value T) []byte {
	data, err := json.Marshal(value)
	must(t, err)
	return data
}

type testStore struct {
	*Store
	t testing.TB

	eventsMu sync.Mutex
	events   []string
}

func newStore(t testing.TB, options Options) *testStore {
	isolate.Need(t)
	// The name holds what mount options use as separators.
	return openStore(t, filepath.Join(isolatedDir(t), "a,b:c"), options)
}

func openStore(t testing.TB, dir string, options Options) *testStore {
	s, err := Open(dir, options, slog.New(slog.DiscardHandler))
	must(t, err)
	s.registries.ResumePause = time.Millisecond
	t.Cleanup(func() { must(t, s.UnmountAll("")) })
	return &testStore{Store: s, t: t}
}

// isolatedDir is on the private /run, which holds overlays even where the temporary folder is itself one.
func isolatedDir(t testing.TB) string {
	dir, err := os.MkdirTemp("/run", "image")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	return dir
}

func (s *testStore) try(ctx context.Context, id, name string, policy v1.PullPolicy, secrets ...*v1.Secret) (*Rootfs, error) {
	return s.Mount(ctx, id, registry.Request{
		Name: name, Policy: policy,
		Secrets: func(context.Context) []*v1.Secret { return secrets },
		Event: func(warning bool, reason, message string) {
			s.eventsMu.Lock()
			defer s.eventsMu.Unlock()
			s.events = append(s.events, fmt.Sprintf("%t %s %s", warning, reason, message))
		},
	})
}

func (s *testStore) mount(id, name string, policy v1.PullPolicy, secrets ...*v1.Secret) *Rootfs {
	s.t.Helper()
	rootfs, err := s.try(s.t.Context(), id, name, policy, secrets...)
	must(s.t, err)
	return rootfs
}

func (s *testStore) refuses(name string, policy v1.PullPolicy, reason, text string, secrets ...*v1.Secret) {
	s.t.Helper()
	_, err := s.try(s.t.Context(), "refused", name, policy, secrets...)
	if failure, ok := errors.AsType[*registry.Error](err); !ok || failure.Reason != reason || !strings.Contains(err.Error(), text) {
		s.t.Fatalf("got %v, want %s with %q", err, reason, text)
	}
}

func (s *testStore) count(folder string) int {
	entries, err := os.ReadDir(s.path(folder))
	must(s.t, err)
	return len(entries)
}

func wantFile(t *testing.T, rootfs *Rootfs, name, want string) {
	t.Helper()
	if got, err := os.ReadFile(filepath.Join(rootfs.Path, name)); err != nil || string(got) != want {
		t.Errorf("%s holds %q, %v; want %q", name, got, err, want)
	}
}

func wantAbsent(t *testing.T, dir string, names ...string) {
	t.Helper()
	for _, name := range names {
		if _, err := os.Lstat(filepath.Join(dir, name)); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("%s should not exist: %v", name, err)
		}
	}
}
