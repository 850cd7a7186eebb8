//go:build linux

package mount

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

func TestSubPathFollowsLinksOnlyInsideItsVolume(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	must(t, errors.Join(os.MkdirAll(dir+"/releases/3", 0o755), os.WriteFile(dir+"/releases/3/file", nil, 0o600)))
	for link, target := range map[string]string{
		"current": dir + "/releases/3", "releases/top": "..", "out": outside, "up": "../", "dangling": "missing",
	} {
		must(t, os.Symlink(target, filepath.Join(dir, link)))
	}
	for subPath, want := range map[string]string{
		"current": "releases/3", "current/file": "releases/3/file", "current/new/deep": "releases/3/new/deep",
		"new": "new", "releases/top": ".",
	} {
		if got, err := followLinks(dir, subPath); got != want || err != nil {
			t.Errorf("%s: got %s, %v, want %s", subPath, got, err, want)
		}
	}
	for _, subPath := range []string{"out", "out/new", "up", "up/new", "dangling", "dangling/new"} {
		if got, err := followLinks(dir, subPath); !errors.Is(err, errBadLink) {
			t.Errorf("%s: got %s, %v", subPath, got, err)
		}
	}
}

func TestSubPathIsWholeWhileItsVolumeChanges(t *testing.T) {
	dir, target := t.TempDir(), filepath.Join(t.TempDir(), "copy")
	write := func(i int) error {
		data := []byte(strconv.Itoa(i))
		return volume.Write(dir, []provider.File{{Path: "sub/a", Data: data, Mode: 0o644}, {Path: "sub/b", Data: data, Mode: 0o644}}, volume.Owner{})
	}
	must(t, write(0))
	var writer sync.WaitGroup
	defer writer.Wait()
	var done atomic.Bool
	writer.Go(func() {
		defer done.Store(true)
		for i := range 200 {
			if err := write(i); err != nil {
				t.Error(err)
			}
		}
	})
	for last := false; !last; {
		last = done.Load()
		for _, subPath := range []string{"sub", "..data/sub"} {
			_, _, err := CopySubPath(t.Context(), dir, subPath, target)
			a, errA := os.ReadFile(target + "/a")
			b, errB := os.ReadFile(target + "/b")
			if err := errors.Join(err, errA, errB); err != nil || string(a) != string(b) {
				t.Fatalf("%s: got %q and %q, %v", subPath, a, b, err)
			}
		}
	}
}

func TestEveryFolderOfANewSubPathHasTheVolumesMode(t *testing.T) {
	volume, want := t.TempDir(), os.ModeDir|os.ModeSetgid|os.ModeSticky|0o777
	must(t, os.Chmod(volume, want))
	handle, err := openOrMake(t.Context(), volume, "a/b/")
	must(t, err)
	must(t, handle.Close())
	for _, dir := range []string{"a", "a/b"} {
		info, err := os.Stat(filepath.Join(volume, dir))
		must(t, err)
		if info.Mode() != want {
			t.Errorf("%s: got %v, want %v", dir, info.Mode(), want)
		}
	}
}
