//go:build linux

package image

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

func (s *testStore) collect(bytes int64) int64 {
	freed, err := s.Collect(s.t.Context(), bytes)
	must(s.t, err)
	return freed
}

func (s *testStore) wantImages(want ...string) {
	s.t.Helper()
	var got []string
	for _, img := range s.List() {
		got = append(got, filepath.Base(img.Names[1]))
	}
	if diff := cmp.Diff(want, got); diff != "" {
		s.t.Error(diff)
	}
}

func TestEachRunStartsFresh(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	name := r.host + "/app"
	r.push("app", layerOf(file("f", "image")))
	first, other := s.mount("pod_a", name, ""), s.mount("other_a", name, "")
	must(t, os.WriteFile(filepath.Join(first.Path, "f"), []byte("changed"), 0o600))
	wantFile(t, &Rootfs{Path: s.WritableDir("pod_a")}, "f", "changed")
	wantFile(t, s.mount("pod_a", name, ""), "f", "image")
	for range 2 {
		must(t, s.UnmountAll("pod_"))
		must(t, s.Unmount("pod_a"))
	}
	wantAbsent(t, first.Path, "")
	wantFile(t, other, "f", "image")
	wantStat(t, &Rootfs{Path: s.dir}, ".", unix.S_IFDIR|0o700, 0)
	for _, id := range []string{"", "..", "a/b", "/"} {
		if _, err := s.try(t.Context(), id, name, ""); err == nil {
			t.Errorf("%q was accepted as an id", id)
		}
	}
	must(t, s.Reset())
	must(t, s.Reset())
	wantAbsent(t, s.dir, "")
}

func TestCollectGoesByUseAndSparesPinsAcrossRestarts(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	const unit = 64 << 10
	base := layerOf(file("base", strings.Repeat("b", 4*unit)))
	for _, name := range []string{"pinned", "recent", "old"} {
		r.push(name, base, layerOf(file("f", strings.Repeat(name[:1], unit))))
	}
	pinned := s.mount("pinned", r.host+"/pinned", "")
	for _, name := range []string{"recent", "old", "recent"} {
		s.mount("run", r.host+"/"+name, "")
	}
	must(t, s.Unmount("run"))

	s = openStore(t, s.dir, Options{})
	if freed := s.collect(1); freed < unit || freed >= 2*unit {
		t.Errorf("one image freed %d bytes", freed)
	}
	s.refuses(r.host+"/old", v1.PullNever, registry.ReasonNeverPull, "")
	s.collect(math.MaxInt64)
	s.wantImages("pinned:latest")
	wantFile(t, pinned, "base", strings.Repeat("b", 4*unit))
	must(t, s.Unmount("pinned"))
	if freed := s.collect(1); freed < 5*unit || s.count(layersDir)+s.count(imagesDir)+s.count(tmpDir) != 0 {
		t.Errorf("the last image freed %d bytes and left %d layers", freed, s.count(layersDir))
	}
}

func TestCollectNeverBreaksAPullOrAMount(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	base := layerOf(file("base", "x"))
	var users sync.WaitGroup
	for i := range 4 {
		id, name := strconv.Itoa(i), "app"+strconv.Itoa(i%2)
		r.push(name, base, layerOf(file("f", name)))
		users.Go(func() {
			for range 15 {
				rootfs, err := s.try(t.Context(), id, r.host+"/"+name, "")
				if err == nil {
					_, err = s.Collect(t.Context(), math.MaxInt64)
					wantFile(t, rootfs, "base", "x")
					wantFile(t, rootfs, "f", name)
				}
				unmountErr := s.Unmount(id)
				if _, collectErr := s.Collect(t.Context(), math.MaxInt64); err != nil || unmountErr != nil || collectErr != nil {
					t.Error(err, unmountErr, collectErr)
				}
			}
		})
	}
	users.Wait()
}

func TestOpenRecoversFromACrash(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	lost := layerOf(file("f", "lost"))
	r.push("whole", layerOf(file("f", "whole")))
	r.push("damaged", lost, layerOf(file("g", "")))
	s.mount("run", r.host+"/damaged", "")
	must(t, unix.Unmount(s.mount("run", r.host+"/whole", "").Path, 0)) // as a reboot does
	must(t, os.Truncate(s.path(layersDir, digestOf(lost.plain).Hex, metadataFile), 0))
	for _, dir := range []string{"tmp/half/fs", "runs/unpinned", "runs/.probe/rootfs"} {
		must(t, os.MkdirAll(s.path(dir), 0o700))
	}

	s = openStore(t, s.dir, Options{})
	s.wantImages("whole:latest")
	must(t, s.UnmountAll(""))
	if got := [3]int{s.count(layersDir), s.count(tmpDir), s.count(runsDir)}; got != [3]int{1, 0, 0} {
		t.Errorf("layers, leftovers and runs: %v", got)
	}
	wantFile(t, s.mount("run", r.host+"/damaged", ""), "f", "lost")

	must(t, os.Truncate(s.path(namesFile), 3))
	wantFile(t, openStore(t, s.dir, Options{}).mount("run", r.host+"/whole", ""), "f", "whole")
}

func TestNothingIsLeftWhereverTheDiskRunsOutOfInodes(t *testing.T) {
	r, dir := plainRegistry(t), isolatedDir(t)
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "nr_inodes=1000"))
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	s := openStore(t, dir, Options{})
	r.push("a", layerOf(file("a", "a")))
	for spare := range uint64(50) {
		var disk unix.Statfs_t
		must(t, unix.Statfs(dir, &disk))
		must(t, unix.Mount("", dir, "", unix.MS_REMOUNT, fmt.Sprint("nr_inodes=", disk.Files-disk.Ffree+spare)))
		_, err := s.try(t.Context(), "run", r.host+"/a", "")
		must(t, s.Unmount("run"))
		if left := s.count(tmpDir) + s.count(runsDir); left > 0 {
			t.Fatalf("with %d inodes to spare, %d folders are left after %v", spare, left, err)
		}
		if err == nil {
			return
		}
	}
	t.Fatal("the image never fitted")
}

func TestStoreOpensOnAFullDiskAndMountsWritablyOrNotAtAll(t *testing.T) {
	r, dir := plainRegistry(t), isolatedDir(t)
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "nr_inodes=1000"))
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	r.push("a", layerOf(file("a", "a")))
	roomy := openStore(t, dir, Options{})
	roomy.mount("run", r.host+"/a", "")
	must(t, roomy.Unmount("run"))
	for spare := range uint64(20) {
		var disk unix.Statfs_t
		must(t, unix.Statfs(dir, &disk))
		must(t, unix.Mount("", dir, "", unix.MS_REMOUNT, fmt.Sprint("nr_inodes=", disk.Files-disk.Ffree+spare)))
		full := openStore(t, dir, Options{})
		rootfs, err := roomy.try(t.Context(), "run", r.host+"/a", v1.PullNever)
		must(t, unix.Mount("", dir, "", unix.MS_REMOUNT, "nr_inodes=1000"))
		if err == nil {
			must(t, os.WriteFile(filepath.Join(rootfs.Path, "new"), nil, 0o600))
		}
		must(t, roomy.Unmount("run"))
		wantFile(t, full.mount("run", r.host+"/a", v1.PullNever), "a", "a")
		must(t, full.Unmount("run"))
	}
}

func TestOpenNamesAFileSystemThatCannotHoldOverlays(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	r.push("app")
	_, err := Open(filepath.Join(s.mount("run", r.host+"/app", "").Path, "state"), Options{}, s.log)
	if err == nil || !strings.Contains(err.Error(), "VKUBELET_STATE_DIR") {
		t.Errorf("got %v", err)
	}
}

func BenchmarkMountAndUnmount(b *testing.B) {
	r := plainRegistry(b)
	s := openStore(b, b.TempDir(), Options{})
	r.push("app", layerOf(file("a", "")), layerOf(file("b", "")), layerOf(file("c", "")))
	s.mount("run", r.host+"/app", "")
	for b.Loop() {
		must(b, s.Unmount("run"))
		s.mount("run", r.host+"/app", "")
	}
}

func TestAHungDiskHoldsNoCallForEver(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	r.push("app", layerOf(file("f", "image")))
	s.mount("old", r.host+"/app", "")
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		t.Skip(err)
	}
	defer device.Close()
	must(t, unix.Mount("hung", s.path(runsDir), "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", device.Fd())))
	s.mountTimeout = 20 * time.Millisecond
	_, err = s.try(t.Context(), "new", r.host+"/app", "")
	for _, err := range []error{err, s.Unmount("new"), s.Unmount("old")} {
		if !strings.Contains(fmt.Sprint(err), "hung or busy") {
			t.Errorf("got %v", err)
		}
	}
	must(t, unix.Unmount(s.path(runsDir), unix.MNT_DETACH))
	must(t, device.Close())
	s.mountTimeout = mountTimeout
	must(t, s.UnmountAll(""))
	s.collect(math.MaxInt64)
	s.wantImages()
}
