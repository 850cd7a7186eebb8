package reset

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/mock"
)

// slowHost is a provider whose pods end five seconds after their first Stop.
type slowHost struct {
	provider.Provider
	observer  provider.Observer
	pods      []types.UID
	removeErr error
	returned  atomic.Bool
	wasReset  bool
}

func (h *slowHost) Run(ctx context.Context) error {
	<-ctx.Done()
	h.returned.Store(true)
	return nil
}

func (h *slowHost) List(context.Context) ([]types.UID, error) { return slices.Clone(h.pods), nil }

func (h *slowHost) Stop(_ context.Context, pod *v1.Pod, by time.Time) (provider.Status, error) {
	if wait := time.Until(by.Add(5 * time.Second)); wait > 0 {
		observer := h.observer
		time.AfterFunc(wait, func() { observer.PodChanged(pod.UID) })
		return provider.Status{Phase: v1.PodRunning}, nil
	}
	return provider.Status{Phase: v1.PodFailed}, nil
}

func (h *slowHost) Remove(_ context.Context, uid types.UID) error {
	if h.removeErr == nil {
		h.pods = slices.DeleteFunc(h.pods, func(held types.UID) bool { return held == uid })
	}
	return h.removeErr
}

func (h *slowHost) Reset(context.Context) error {
	if len(h.pods) > 0 || !h.returned.Load() {
		return errors.New("reset too soon")
	}
	h.wasReset = true
	return nil
}

// Open makes slowHost its own settings.
func (h *slowHost) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	if host.NodeName != "edge" {
		return nil, errors.New("opened for " + host.NodeName + ", not the directory's tenant")
	}
	if _, err := host.Journal.Swap(ctx, &v1.Pod{}, provider.Submission{}, provider.Submission{}); err == nil {
		return nil, errors.New("the Journal works without an API server")
	}
	h.observer = host.Observer
	h.returned.Store(false)
	return h, nil
}

func (h *slowHost) reset(t *testing.T, dir string, out io.Writer) error {
	return Run(t.Context(), Options{
		Program: config.Program{Kinds: []provider.Kind{
			mock.Kind(),
			{Name: "slow", Capabilities: provider.Capabilities{HostLocal: true}, Settings: func() provider.Settings { return h }},
		}},
		Environ: map[string]string{"VKUBELET_STATE_DIR": dir, "VKUBELET_PROVIDER": "mock", "KUBECONFIG": "/absent"},
		Out:     out,
		Log:     slog.New(slog.DiscardHandler),
	})
}

func usedStateDir(t *testing.T) *statedir.Dir {
	t.Helper()
	state, err := statedir.Open(t.TempDir(), statedir.Tenant{Node: "edge", Provider: "slow"})
	if err == nil {
		err = errors.Join(state.Bind(), os.MkdirAll(filepath.Join(state.Path(), "pods", "a"), 0o700))
	}
	if err != nil {
		t.Fatal(err)
	}
	return state
}

func writeFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func wantEntries(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("in %s (-want +got):\n%s", dir, diff)
	}
}

func wantFailure(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

func TestResetKeepsItsRecordsUntilItSucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		state, outside := usedStateDir(t), writeFile(t, "kept")
		dir, host := state.Path(), &slowHost{pods: []types.UID{"a", "b"}, removeErr: errors.New("device busy")}
		wantFailure(t, host.reset(t, dir, io.Discard), "stop it first")
		if err := errors.Join(state.Close(), os.Symlink(filepath.Dir(outside), filepath.Join(dir, "pods", "link"))); err != nil {
			t.Fatal(err)
		}
		wantFailure(t, host.reset(t, dir, io.Discard), "pod b: device busy")
		wantEntries(t, dir, "agent.json", "format", "lock", "pods")

		host.removeErr = nil
		for _, want := range []string{"kubectl delete node edge", "Nothing to reset"} {
			var out strings.Builder
			if err := host.reset(t, dir, &out); err != nil || !host.wasReset || !strings.Contains(out.String(), want) {
				t.Errorf("error %v, host reset %t, output %q; want %q", err, host.wasReset, &out, want)
			}
			wantEntries(t, dir)
		}
		wantEntries(t, filepath.Dir(outside), "file")
	})
}

func TestResetLeavesOtherFoldersAlone(t *testing.T) {
	dir := filepath.Dir(writeFile(t, "kept"))
	wantFailure(t, new(slowHost).reset(t, dir, io.Discard), "not vkubelet's")
	if err := new(slowHost).reset(t, filepath.Join(dir, "absent"), io.Discard); err != nil {
		t.Error(err)
	}
	wantEntries(t, dir, "file")
}
