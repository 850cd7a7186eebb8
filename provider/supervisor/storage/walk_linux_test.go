package storage

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

const mi = 1 << 20

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fill(t *testing.T, path string, size int) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, make([]byte, size), 0o644))
}

func mount(t *testing.T, source, target, kind string, flags uintptr, options string) {
	t.Helper()
	must(t, os.MkdirAll(target, 0o755))
	must(t, unix.Mount(source, target, kind, flags, options))
	t.Cleanup(func() { must(t, unix.Unmount(target, unix.MNT_DETACH)) })
}

func TestAWalkCountsOnlyTheFoldersOwnFiles(t *testing.T) {
	isolate.Need(t)
	dir := t.TempDir()
	mount(t, "tmpfs", dir, "tmpfs", 0, "huge=never")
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

	if got, want := Measure(t.Context(), pod, dir+"/missing"), (Footprint{Bytes: mi, Inodes: 7}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestAModeHidesNothingFromAWalkByTheOwner(t *testing.T) {
	isolate.Need(t)
	const user = 64001
	dir := t.TempDir()
	mount(t, "tmpfs", dir, "tmpfs", 0, "huge=never")
	t.Chdir(dir)
	must(t, syscall.Seteuid(user))
	defer func() { must(t, syscall.Seteuid(0)) }()
	fill(t, "pod/inner/file", mi)
	must(t, os.Chmod("pod/inner", 0o400))
	must(t, os.Chmod("pod", 0))

	if got, want := Measure(t.Context(), "pod"), (Footprint{Bytes: mi, Inodes: 3}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if info, err := os.Stat("pod"); err != nil || info.Mode().Perm() != 0 {
		t.Errorf("the folder is left as %v, %v", info, err)
	}
}
