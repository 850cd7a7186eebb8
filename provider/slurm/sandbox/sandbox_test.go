//go:build linux

package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// openSandbox returns one whose own folders all lie in the allowed one.
func openSandbox(t *testing.T) (s *Sandbox, allowed string) {
	t.Helper()
	isolate.Need(t)
	allowed = t.TempDir()
	t.Cleanup(func() { must(t, mount.Remove(allowed)) })
	for _, dir := range []string{"tmp/own/memory", "tmp/own/disk", "tmp/vkubelet_7_node_1", "private/state/pki", "data", "site/twin", "part/twin", "local"} {
		must(t, os.MkdirAll(filepath.Join(allowed, dir), 0o700))
	}
	// The agent knows its state directory by another name.
	must(t, os.Symlink("private/state", allowed+"/state"))
	s, err := Open(Options{
		Site: spool.Site{AllowedHostPaths: []string{allowed}, PrivatePaths: []string{allowed + "/state"}},
		Job:  spool.Dir(allowed + "/shared").Job("uid"), MemoryDir: allowed + "/tmp/own/memory", ScratchDir: allowed + "/tmp/own/disk",
		TempDir: allowed + "/local/job.4321.0/tmp", JobID: "4321",
	})
	must(t, err)
	return s, allowed
}

func containerWith(source v1.VolumeSource) supervisor.Container {
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main"}}, Volumes: []v1.Volume{{Name: "v", VolumeSource: source}}}}
	return supervisor.Container{Pod: pod, Spec: &pod.Spec.Containers[0], ID: "run"}
}

func TestHostPathStaysOutOfWhatIsPrivate(t *testing.T) {
	s, allowed := openSandbox(t)
	must(t, errors.Join(os.Symlink(t.TempDir(), allowed+"/out"), os.Mkdir(allowed+"/twin", 0o700), os.WriteFile(allowed+"/file", nil, 0o600)))
	for target, source := range map[string]string{"/twin": "/private", "/site/twin": "/private", "/part/twin": "/private/state/pki"} {
		must(t, unix.Mount(allowed+source, allowed+target, "", unix.MS_BIND, ""))
	}
	for path, want := range map[string]string{
		"data/new":                   "",
		"tmp/new":                    "",
		"file":                       "not a directory",
		"out":                        "symbolic link",
		"out/new":                    "symbolic link",
		"../new":                     "'..'",
		".":                          "overlaps",
		"private":                    "overlaps",
		"private/state/pki":          "overlaps",
		"twin":                       "overlaps",
		"twin/state/new":             "overlaps",
		"twin/data":                  "",
		"site":                       "overlaps",
		"part/twin/new":              "overlaps",
		"local/job.99.0":             "overlaps",
		"local/job.99.0/tmp":         "overlaps",
		"local/job.99.0-data":        "",
		"shared/jobs/other":          "overlaps",
		"tmp":                        "overlaps",
		"tmp/vkubelet_7_node_1/disk": "overlaps",
	} {
		c := containerWith(v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: allowed + "/" + path, Type: new(v1.HostPathDirectoryOrCreate)}})
		_, prepareErr := s.PrepareVolume(t.Context(), c.Pod, &c.Pod.Spec.Volumes[0], nil)
		_, mountsErr := s.Mounts(t.Context(), c, []v1.VolumeMount{{Name: "v", MountPath: "/v"}})
		for _, err := range []error{prepareErr, mountsErr} {
			if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got %v, want %q", path, err, want)
			}
		}
	}
}

func TestAHostPathIsPinnedAndOutlastsTheSandbox(t *testing.T) {
	s, allowed := openSandbox(t)
	must(t, errors.Join(os.WriteFile(allowed+"/data/file", []byte("data"), 0o600), os.Symlink(allowed+"/private", allowed+"/data/link")))
	c := containerWith(v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: allowed + "/data"}})
	_, err := s.PrepareVolume(t.Context(), c.Pod, &c.Pod.Spec.Volumes[0], nil)
	must(t, err)

	if mounts, err := s.Mounts(t.Context(), c, []v1.VolumeMount{{Name: "v", MountPath: "/v", SubPath: "link"}}); err == nil {
		if _, err := os.Stat(mounts[0].Source + "/state"); err == nil {
			t.Error("a subPath has followed a link out of its volume")
		}
	}
	_, err = s.Mounts(t.Context(), c, []v1.VolumeMount{
		{Name: "v", MountPath: "/var/run/inner"}, {Name: "v", MountPath: "/run/link/outside"}, {Name: "v", MountPath: "/run", ReadOnly: true},
	})
	must(t, err)
	_, innerErr := os.Stat(allowed + "/data/inner")
	if _, outsideErr := os.Stat(allowed + "/private/outside"); innerErr != nil || outsideErr == nil {
		t.Errorf("mount points belong inside a read-only volume (%v), and not behind its links (%v)", innerErr, outsideErr)
	}

	mounts, err := s.Mounts(t.Context(), c, []v1.VolumeMount{{Name: "v", MountPath: "/v"}})
	must(t, err)
	must(t, errors.Join(os.Rename(allowed+"/data", allowed+"/moved"), os.Symlink("private", allowed+"/data")))
	if got, err := os.ReadFile(mounts[0].Source + "/file"); string(got) != "data" {
		t.Errorf("after a swap the mount has %q: %v", got, err)
	}
	must(t, s.StopSandbox(t.Context(), "uid"))
	left, _ := filepath.Glob(allowed + "/tmp/own/*/*")
	if _, err := os.Stat(allowed + "/moved/file"); err != nil || left != nil {
		t.Errorf("the sandbox has left %q, and the hostPath's file: %v", left, err)
	}
}

func TestAHostPathIsMountedOnDemand(t *testing.T) {
	s, allowed := openSandbox(t)
	// The kernel mounts this file system's folder "tracing" as an automounter would.
	mountErr := errors.Join(unix.Mount("debugfs", allowed+"/data", "debugfs", 0, ""), unix.Mount("debugfs", allowed+"/local", "debugfs", 0, ""))
	if _, err := os.Stat(allowed + "/local/tracing/README"); mountErr != nil || err != nil {
		t.Skip("this kernel has no folder that it mounts on demand")
	}
	c := containerWith(v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: allowed + "/data/tracing"}})
	_, err := s.PrepareVolume(t.Context(), c.Pod, &c.Pod.Spec.Volumes[0], nil)
	must(t, err)
	mounts, err := s.Mounts(t.Context(), c, []v1.VolumeMount{{Name: "v", MountPath: "/v"}})
	must(t, err)
	table, err := mount.ReadTable()
	must(t, err)
	if got := table[mounts[0].Source].FSType; got != "tracefs" {
		t.Errorf("the container would get the empty mount point, on %s", got)
	}
}

func TestStorageLimitsSeeVolumesAndWhatAContainerWrites(t *testing.T) {
	s, _ := openSandbox(t)
	c := containerWith(v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}})
	c.Spec.Resources.Limits = v1.ResourceList{v1.ResourceEphemeralStorage: resource.MustParse("1Mi")}
	_, err := s.PrepareVolume(t.Context(), c.Pod, &c.Pod.Spec.Volumes[0], nil)
	must(t, err)
	mounts, err := s.Mounts(t.Context(), c, []v1.VolumeMount{{Name: "v", MountPath: "/v"}})
	must(t, err)
	overLimit := func() string {
		why, _ := storage.OverLimit(t.Context(), supervisor.ActivePod{Pod: c.Pod, Containers: []supervisor.Container{c}}, storageLayout{s})
		return why.Message
	}
	for dir, want := range map[string]string{mounts[0].Source: "EmptyDir volume", s.WritableDir(c): "ephemeral local storage"} {
		before := overLimit()
		must(t, os.WriteFile(dir+"/large", make([]byte, 2<<20), 0o600))
		if got := overLimit(); before != "" || !strings.Contains(got, want) {
			t.Errorf("got %q and then %q, want nothing and then %q", before, got, want)
		}
		must(t, os.Remove(dir+"/large"))
	}
}
