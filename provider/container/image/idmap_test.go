//go:build linux

package image

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/container/namespace"
	"github.com/vkubelet/vkubelet/provider/container/userns"
)

func TestMappedRootsShareTheirLayers(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	if err := namespace.CheckUsers(); err != nil {
		t.Skip(err)
	}
	pod := namespace.Set(t.TempDir())
	users := userns.Mapping{IDs: userns.Size, Path: pod.User()}
	must(t, pod.Create(namespace.Spec{Network: true, IPC: true, IDs: users.IDs}))
	t.Cleanup(func() { must(t, pod.Remove()) })
	r.push("app", layerOf(folder("home", 0o700, 5), file("home/f", "image")))
	mapped, plain := s.mount("mapped", r.host+"/app", ""), s.mount("plain", r.host+"/app", "")

	must(t, s.MapIDs("mapped", users))
	wantStat(t, mapped, ".", unix.S_IFDIR|0o755, userns.Size)
	wantStat(t, mapped, "home", unix.S_IFDIR|0o700, userns.Size+5)
	wantStat(t, plain, "home", unix.S_IFDIR|0o700, 5)
	wantAbsent(t, s.WritableDir("mapped"), "home")

	// An agent that is killed in MapIDs leaves the whole store mounted in the run's folder.
	left := s.path(runsDir, "mapped", mappedDir)
	must(t, users.BindReadOnly(s.dir, left))
	if os.RemoveAll(filepath.Join(left, layersDir)) == nil {
		t.Error("the layers could be deleted through the leftover")
	}
	must(t, s.Unmount("mapped"))
	wantAbsent(t, s.path(runsDir), "mapped")
	wantFile(t, plain, "home/f", "image")
}
