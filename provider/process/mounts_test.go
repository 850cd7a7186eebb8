package process

import (
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
)

func TestEveryFolderOfANewSubPathHasTheVolumesMode(t *testing.T) {
	volume, want := hostpath.RealPath(t.TempDir()), fs.ModeDir|fs.ModeSticky|0o775
	if err := os.Chmod(volume, want); err != nil {
		t.Fatal(err)
	}
	if err := (&link{at: "/data", source: volume, subPath: "a/b"}).resolve(); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"a", "a/b"} {
		info, err := os.Stat(filepath.Join(volume, name))
		if err != nil {
			t.Fatal(err)
		}
		if info.Mode() != want {
			t.Errorf("%s: got %v, want %v", name, info.Mode(), want)
		}
	}
}

func TestMountPointSaysWhatItsLinksLeadTo(t *testing.T) {
	state, cache := hostpath.RealPath(t.TempDir()), hostpath.RealPath(t.TempDir())
	r := &hostRuntime{
		allowed: hostpath.Resolve([]string{cache}),
		layout:  layout{state, openMemoryFolder(state, func() []string { return nil }, slog.New(slog.DiscardHandler))},
	}
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "pod"}, Spec: v1.PodSpec{Volumes: []v1.Volume{
		{Name: "data", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}},
		{Name: "keys", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{}}},
		{Name: "cache", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: cache}}},
	}}}
	c := supervisor.Container{Pod: pod, Spec: &v1.Container{Name: "main"}}
	_, err := r.ensureSandbox(pod)
	must(t, err)
	data, keys := r.volumeDir(pod, "data"), r.volumeDir(pod, "keys")
	for _, dir := range []string{filepath.Join(data, "real"), keys, r.layout.tasks(pod.UID)} {
		must(t, os.MkdirAll(dir, 0o755))
	}
	must(t, os.Symlink("real", filepath.Join(data, "link")))
	must(t, os.WriteFile(r.taskFile(c)+".sibling", nil, 0o600))

	mounts := []v1.VolumeMount{
		{Name: "data", MountPath: "/data", SubPath: "link"},
		{Name: "keys", MountPath: "/key", SubPath: "key"},
		{Name: "cache", MountPath: "/cache", SubPath: "part", ReadOnly: true},
	}
	got, err := r.makeMountPoint(c, r.volumeLinks(pod, mounts), nil)
	if want := []mounted{{data + "/real", false}, {keys, true}, {cache + "/part", true}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v: %v", got, want, err)
	}
	if exists(r.taskFile(c) + ".sibling") {
		t.Error("a file of the last run is left")
	}

	mounts = append(mounts, v1.VolumeMount{Name: "cache", MountPath: "/all"})
	if _, err := r.makeMountPoint(c, r.volumeLinks(pod, mounts), nil); err == nil || !strings.Contains(err.Error(), "/cache cannot be read-only") {
		t.Errorf("with the same files writable elsewhere: %v", err)
	}
}
