//go:build linux

package evict

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func mount(t *testing.T, source, target, kind string, flags uintptr, options string) {
	t.Helper()
	must(t, os.MkdirAll(target, 0o755))
	must(t, unix.Mount(source, target, kind, flags, options))
	t.Cleanup(func() { must(t, unix.Unmount(target, unix.MNT_DETACH)) })
}

func smallDisk(t *testing.T) string {
	t.Helper()
	isolate.Need(t)
	dir := t.TempDir()
	mount(t, "tmpfs", dir, "tmpfs", 0, "size=16m,nr_inodes=100,huge=never")
	return dir
}

func TestMeasureHost(t *testing.T) {
	dir := smallDisk(t)
	fill(t, dir+"/file", 4*mi)
	got, err := MeasureHost(dir, func() (int64, error) { return 5, nil })
	must(t, err)
	if got.Disk != (Supply{12 * mi, 16 * mi}) || got.Inodes != (Supply{98, 100}) || got.Memory.Available != 5 {
		t.Errorf("got %+v", got)
	}

	got, err = MeasureHost(dir+"/missing", func() (int64, error) { return 0, os.ErrNotExist })
	if err == nil || got.Disk != (Supply{}) || got.Memory.Available == 0 {
		t.Errorf("got %+v, %v; want an error, no disk, and the host's memory", got, err)
	}
}

func TestAWalkCountsOnlyTheFoldersOwnFiles(t *testing.T) {
	dir := smallDisk(t)
	pod := dir + "/pod"
	fill(t, dir+"/outside/file", 2*mi)
	fill(t, pod+"/a/b/file", mi)
	fill(t, pod+"/sparse", 0)
	must(t, os.Truncate(pod+"/sparse", 8*mi))
	must(t, os.Link(pod+"/a/b/file", pod+"/again"))
	must(t, os.Symlink("../outside", pod+"/link"))
	must(t, unix.Mkfifo(pod+"/fifo", 0o600))
	mount(t, dir+"/outside", pod+"/bound", "", unix.MS_BIND, "")
	mount(t, "tmpfs", pod+"/memory", "tmpfs", 0, "")
	fill(t, pod+"/memory/file", 4*mi)

	if got, want := measureFolders(t.Context(), pod, dir+"/missing"), (footprint{bytes: mi, inodes: 7}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
