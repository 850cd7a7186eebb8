//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// newVolumeRuntime has just enough to make volumes, on a node with 1 GiB.
func newVolumeRuntime(t *testing.T) *ociRuntime {
	t.Helper()
	isolate.Need(t)
	r := &ociRuntime{runDir: t.TempDir(), diskDir: t.TempDir()}
	r.facts.node.Capacity = v1.ResourceList{v1.ResourceMemory: resource.MustParse("1Gi")}
	t.Cleanup(func() { must(t, mount.Remove(r.runDir)) })
	return r
}

func podWithUID(uid types.UID) *v1.Pod {
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main"}}}}
	pod.UID = uid
	return pod
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %q", err, text)
	}
}

func TestAPodsTmpfsIsBoundedAndOutOfSwap(t *testing.T) {
	r := newVolumeRuntime(t)
	fill := func(pod *v1.Pod, files []provider.File) error {
		target, err := r.PrepareVolume(t.Context(), pod, &v1.Volume{Name: "v", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{}}}, nil)
		must(t, err)
		return volume.Write(target.Dir, files, target.Owner)
	}
	small := podWithUID("small")
	small.Spec.Containers[0].Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("4Mi")}
	size := 4096 * int64(os.Getpagesize())
	large := []provider.File{{Path: "large", Data: make([]byte, size)}, {Path: "more", Data: []byte("x")}}
	many := make([]provider.File, 9000)
	for i := range many {
		many[i].Path = strconv.Itoa(i)
	}
	wantError(t, fill(small, large), "do not fit in its tmpfs")
	wantError(t, fill(small, many), "8192 files")
	wantError(t, r.podDirs(small.UID).checkTmpfsSpace(int(size)), "do not fit in its tmpfs")
	must(t, r.podDirs(small.UID).checkTmpfsSpace(1<<20))
	if unlimited := podWithUID("unlimited"); r.facts.node.Capacity.Memory().Value()/16 > size {
		must(t, fill(unlimited, large))
	}

	table, err := mount.ReadTable()
	must(t, err)
	probe := t.TempDir()
	if unix.Mount("tmpfs", probe, "tmpfs", 0, "noswap") == nil {
		must(t, unix.Unmount(probe, 0))
		if options := table[r.podDirs(small.UID).run].VFSOptions; !strings.Contains(options, "noswap") {
			t.Errorf("the tmpfs has %s", options)
		}
	}
}

func TestConfigMapOfAnOlderAgentStaysWhereItIs(t *testing.T) {
	r, spec := newVolumeRuntime(t), &v1.Volume{Name: "v", VolumeSource: v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{}}}
	old := r.podDirs("old").volume("v")
	put(t, old+"/key", "")
	for uid, want := range map[types.UID]string{"old": old, "new": r.podDirs("new").disk} {
		for range 2 {
			target, err := r.PrepareVolume(t.Context(), podWithUID(uid), spec, nil)
			if err != nil || !volume.Within(target.Dir, want) {
				t.Errorf("%s: got %s, %v; want it in %s", uid, target.Dir, err, want)
			}
		}
	}
	if !exists(old + "/key") {
		t.Error("the older agent's files are hidden")
	}
}

func TestSandboxGoesFromAStateDirectoryThatIsABindMount(t *testing.T) {
	r, twin := newVolumeRuntime(t), t.TempDir()
	must(t, mount.EnsureTmpfs(r.runDir, 0, ""))
	must(t, unix.Mount("", r.runDir, "", unix.MS_SHARED, ""))
	must(t, unix.Mount(r.runDir, twin, "", unix.MS_BIND, ""))
	t.Cleanup(func() { must(t, mount.Remove(twin)) })
	must(t, r.makeSandbox(podWithUID("pod")))
	must(t, mount.EnsureTmpfs(r.podDirs("pod").shm(), 0, ""))
	must(t, r.removeSandbox(t.Context(), "pod"))
}

// localClaim binds every claim to one local volume.
type localClaim struct {
	provider.Inputs
	dir string
}

func (c localClaim) Claim(context.Context, *v1.Volume) (*v1.PersistentVolume, error) {
	bound := &v1.PersistentVolume{}
	bound.Spec.Local = &v1.LocalVolumeSource{Path: c.dir}
	return bound, nil
}

type eventCounter struct {
	provider.Observer
	count atomic.Int32
}

func (e *eventCounter) Event(provider.Event) { e.count.Add(1) }

func TestOnlyAVolumesFirstPodAppliesItsFSGroup(t *testing.T) {
	first, dir, warnings := newVolumeRuntime(t), t.TempDir(), &eventCounter{}
	first.host.Observer = warnings
	for i := range 200 {
		put(t, filepath.Join(dir, strconv.Itoa(i)), "")
	}
	mount := func(r *ociRuntime, gid int64) {
		pod := podWithUID(types.UID(strconv.FormatInt(gid, 10)))
		pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: &gid}
		spec := &v1.Volume{Name: "v", VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{}}}
		if _, err := r.PrepareVolume(t.Context(), pod, spec, localClaim{dir: dir}); err != nil {
			t.Error(err)
		}
	}
	groups := func() (gids []uint32) {
		must(t, filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
			gids = append(gids, info.Sys().(*syscall.Stat_t).Gid)
			return err
		}))
		return slices.Compact(gids)
	}
	var both sync.WaitGroup
	both.Go(func() { mount(first, 1) })
	both.Go(func() { mount(first, 2) })
	both.Wait()
	before := groups()
	if len(before) != 1 || before[0] == 0 || warnings.count.Load() != 1 {
		t.Errorf("two pods at once left the groups %v and %d warnings", before, warnings.count.Load())
	}

	restarted := &ociRuntime{host: first.host, facts: first.facts, runDir: first.runDir, diskDir: first.diskDir}
	if mount(restarted, 3); !slices.Equal(groups(), before) {
		t.Errorf("a pod of the next agent changed the groups to %v", groups())
	}
	for _, uid := range []types.UID{"1", "2", "3"} {
		must(t, restarted.removeSandbox(t.Context(), uid))
	}
	if mount(restarted, 4); !slices.Equal(groups(), []uint32{4}) {
		t.Errorf("a pod that has the volume to itself left the groups %v", groups())
	}
}

func TestFSGroupPassesOverWhatItCannotChange(t *testing.T) {
	r, dir, outside := newVolumeRuntime(t), t.TempDir(), t.TempDir()
	r.host.Log = slog.New(slog.DiscardHandler)
	must(t, errors.Join(mount.EnsureTmpfs(dir+"/a-snapshot", unix.MS_RDONLY, ""), os.Symlink(outside, dir+"/link")))
	t.Cleanup(func() { must(t, mount.Remove(dir+"/a-snapshot")) })
	pod := podWithUID("pod")
	pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(7))}
	spec := &v1.Volume{Name: "v", VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{}}}
	_, err := r.PrepareVolume(t.Context(), pod, spec, localClaim{dir: dir})
	must(t, err)
	for path, want := range map[string]uint32{dir: 7, dir + "/link": 7, outside: 0} {
		var stat unix.Stat_t
		if must(t, unix.Lstat(path, &stat)); stat.Gid != want {
			t.Errorf("%s has the group %d, want %d", path, stat.Gid, want)
		}
	}
}

func TestNewSubPathHasTheKubeletsMode(t *testing.T) {
	r := newVolumeRuntime(t)
	for want, c := range map[uint32]struct {
		medium  v1.StorageMedium
		fsGroup *int64
	}{
		0o0777: {},
		0o2777: {fsGroup: new(int64(7))},
		0o1777: {medium: v1.StorageMediumMemory},
		0o3777: {v1.StorageMediumMemory, new(int64(7))},
	} {
		pod, dir := podWithUID("pod"), filepath.Join(r.runDir, fmt.Sprint(want))
		pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: c.fsGroup}
		must(t, r.makeEmptyDir(pod, &v1.EmptyDirVolumeSource{Medium: c.medium}, dir))
		pins := mount.Pins{Dir: dir + "-pins", Calls: &r.mountCalls}
		_, _, err := pins.SubPath(t.Context(), dir, "a/b", "pin", mount.BindTree)
		must(t, err)
		for _, path := range []string{dir, dir + "/a", dir + "/a/b"} {
			var stat unix.Stat_t
			if must(t, unix.Stat(path, &stat)); stat.Mode&^unix.S_IFMT != want {
				t.Errorf("%s has the mode %o, want %o", path, stat.Mode&^unix.S_IFMT, want)
			}
		}
	}
}

// hang mounts a FUSE file system that answers nothing, until the test closes what it returns.
func hang(t *testing.T, dir string) *os.File {
	t.Helper()
	isolate.Need(t)
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		t.Skip(err)
	}
	must(t, unix.Mount("hung", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", device.Fd())))
	t.Cleanup(func() {
		_ = device.Close()
		_ = unix.Unmount(dir, unix.MNT_DETACH)
	})
	return device
}

func TestHungMountBlocksOneThreadAndNoOtherPath(t *testing.T) {
	dir := t.TempDir()
	device := hang(t, dir)
	var calls mount.Calls
	var started atomic.Int32
	woke := make(chan error, 1)
	for range 3 {
		wantError(t, calls.Run(t.Context(), dir, 20*time.Millisecond, func(ctx context.Context, _ func()) error {
			started.Add(1)
			_, _ = os.Stat(dir + "/file")
			woke <- ctx.Err()
			return nil
		}), "its file system is hung")
	}
	nothing := func(context.Context, func()) error { return nil }
	must(t, calls.Run(t.Context(), t.TempDir(), time.Hour, nothing))

	must(t, unix.Unmount(dir, unix.MNT_DETACH))
	wantError(t, calls.Run(t.Context(), dir, time.Millisecond, nothing), "an earlier call")
	must(t, calls.Run(t.Context(), dir, time.Minute, nothing))

	must(t, device.Close())
	if err := <-woke; err == nil || started.Load() != 1 {
		t.Errorf("%d calls were made, and the late one saw %v", started.Load(), err)
	}
}

func TestRemovalDoesNotWaitForAHungMount(t *testing.T) {
	r := newVolumeRuntime(t)
	must(t, r.makeSandbox(podWithUID("pod")))
	inside := filepath.Join(r.podDirs("pod").emptyDirs(), "v", "mounted")
	must(t, os.MkdirAll(inside, 0o700))
	hang(t, inside)
	must(t, r.removeSandbox(t.Context(), "pod"))
}

func TestImageVolumeIsACopyThatGoesWithItsRun(t *testing.T) {
	r, b := newVolumeRuntime(t), newBuilder(t, v1.PodSecurityContext{})
	b.request.Pod.UID = "pod"
	b.dirs = r.podDirs(b.request.Pod.UID)
	image, past := b.rootfs.Path, time.Unix(1e9, 0)
	put(t, image+"/real/file", "seed")
	must(t, errors.Join(
		os.Chown(image+"/real", 5, 6), os.Chmod(image+"/real", fs.ModeSetgid|0o750),
		os.Chown(image+"/real/file", 7, 8), os.Chmod(image+"/real/file", fs.ModeSetuid|0o711), os.Chtimes(image+"/real/file", past, past),
		unix.Setxattr(image+"/real/file", "trusted.note", []byte("kept"), 0),
		os.Link(image+"/real/file", image+"/real/hard"), os.Symlink("/nowhere", image+"/real/soft"), unix.Mkfifo(image+"/real/pipe", 0o600),
		os.Symlink("/real", image+"/link"),
	))
	b.rootfs.Config.Volumes = map[string]struct{}{"/": {}, "/covered/": {}, "/link": {}, "/real": {}, "/real/file": {}, "relative": {}}
	mounts, err := b.imageVolumes(t.Context(), []containerMount{{Mount: specs.Mount{Destination: "/covered"}}})
	must(t, err)
	describe := func(path string) string {
		info, err := os.Lstat(path)
		must(t, err)
		stat := info.Sys().(*syscall.Stat_t)
		return fmt.Sprintf("%v %d:%d", info.Mode(), stat.Uid, stat.Gid)
	}
	var got []string
	for _, m := range mounts {
		got = append(got, m.Destination+" "+describe(m.Source))
	}
	if diff := cmp.Diff([]string{"/link dgrwxr-x--- 5:6", "/real/file urwx--x--x 7:8", "/relative drwxr-xr-x 0:0"}, got); diff != "" {
		t.Fatalf("(-want +got):\n%s", diff)
	}
	copied := mounts[0].Source
	for _, name := range []string{"/file", "/soft", "/pipe"} {
		if got, want := describe(copied+name), describe(image+"/real"+name); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
	info, err := os.Stat(copied + "/hard")
	must(t, err)
	note := make([]byte, 4)
	_, err = unix.Getxattr(copied+"/file", "trusted.note", note)
	if links := info.Sys().(*syscall.Stat_t).Nlink; links != 2 || !info.ModTime().Equal(past) || string(note) != "kept" {
		t.Errorf("the file has %d names, the time %v and the attribute %q (%v)", links, info.ModTime(), note, err)
	}
	must(t, r.removeRunFolders(t.Context(), supervisor.Container{Pod: b.request.Pod, ID: b.request.ID}))
	if exists(copied) || !volume.Within(copied, b.dirs.disk) {
		t.Errorf("%s is left, or does not count as the pod's storage", copied)
	}
}

func TestRecursiveReadOnlyNeedsSupport(t *testing.T) {
	for _, c := range []struct {
		mode                   v1.RecursiveReadOnlyMode
		supported, given, fail bool
	}{
		{mode: v1.RecursiveReadOnlyDisabled, supported: true},
		{mode: v1.RecursiveReadOnlyIfPossible},
		{mode: v1.RecursiveReadOnlyIfPossible, supported: true, given: true},
		{mode: v1.RecursiveReadOnlyEnabled, fail: true},
		{mode: v1.RecursiveReadOnlyEnabled, supported: true, given: true},
	} {
		b, m := newBuilder(t, v1.PodSecurityContext{}), &containerMount{}
		b.runtime.facts.recursiveReadOnly = c.supported
		err := b.setRecursiveReadOnly(m, v1.VolumeMount{MountPath: "/v", RecursiveReadOnly: &c.mode})
		if (err != nil) != c.fail || m.recursiveReadOnly != c.given || slices.Contains(b.recursiveReadOnly, "/v") != c.given {
			t.Errorf("%+v: got %v, %v, %v", c, m.recursiveReadOnly, b.recursiveReadOnly, err)
		}
	}
}
