//go:build linux

package container

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/sysctls"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func put(t *testing.T, path, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o644))
}

func newBuilder(t *testing.T, security v1.PodSecurityContext) *specBuilder {
	t.Helper()
	pod := &v1.Pod{Spec: v1.PodSpec{SecurityContext: &security, Containers: []v1.Container{{Name: "main"}}}}
	b := &specBuilder{
		runtime:  &ociRuntime{},
		request:  supervisor.Request{Container: supervisor.Container{Pod: pod, Spec: &pod.Spec.Containers[0], ID: "id"}},
		dirs:     podDirs{run: t.TempDir(), disk: t.TempDir()},
		rootfs:   &image.Rootfs{Path: t.TempDir()},
		security: supervisor.Security(pod, &pod.Spec.Containers[0]),
		spec:     specs.Spec{Process: &specs.Process{}},
	}
	must(t, os.MkdirAll(b.dirs.bundle(b.request.ID), 0o700))
	return b
}

func TestUserComesFromThePodThenTheImage(t *testing.T) {
	id := func(n int64) *int64 { return &n }
	for name, c := range map[string]struct {
		imageUser string
		security  v1.PodSecurityContext
		want      specs.User
		fault     string
	}{
		"root by default":     {want: specs.User{AdditionalGids: []uint32{0}}},
		"a name":              {imageUser: "app", want: specs.User{UID: 1000, GID: 100, AdditionalGids: []uint32{50, 100}}},
		"a name and a group":  {imageUser: "app:staff", want: specs.User{UID: 1000, GID: 50, AdditionalGids: []uint32{50}}},
		"an unlisted number":  {imageUser: "7", want: specs.User{UID: 7, AdditionalGids: []uint32{0}}},
		"an unlisted name":    {imageUser: "ghost", fault: "ghost"},
		"the pod's user wins": {"app:staff", v1.PodSecurityContext{RunAsUser: id(7)}, specs.User{UID: 7, AdditionalGids: []uint32{0}}, ""},
		"groups merge": {
			security: v1.PodSecurityContext{RunAsUser: id(1000), RunAsGroup: id(3), FSGroup: id(4), SupplementalGroups: []int64{5}},
			want:     specs.User{UID: 1000, GID: 3, AdditionalGids: []uint32{3, 4, 5, 50}},
		},
		"strict groups": {
			security: v1.PodSecurityContext{RunAsUser: id(1000), SupplementalGroupsPolicy: new(v1.SupplementalGroupsPolicyStrict)},
			want:     specs.User{UID: 1000, GID: 100, AdditionalGids: []uint32{100}},
		},
		"non-root, but root":   {security: v1.PodSecurityContext{RunAsNonRoot: new(true)}, fault: "image will run as root"},
		"non-root, but a name": {imageUser: "app", security: v1.PodSecurityContext{RunAsNonRoot: new(true)}, fault: "non-numeric user (app)"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBuilder(t, c.security)
			b.rootfs.Config.User = c.imageUser
			put(t, b.rootfs.Path+"/accounts", "root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n")
			put(t, b.rootfs.Path+"/etc/group", "staff:x:50:app\n")
			must(t, os.Symlink("/accounts", b.rootfs.Path+"/etc/passwd"))
			if err := b.setUser(); (err != nil) != (c.fault != "") || err != nil && !strings.Contains(err.Error(), c.fault) {
				t.Fatalf("got %v, want %q", err, c.fault)
			}
			if diff := cmp.Diff(c.want, b.spec.Process.User); diff != "" {
				t.Errorf("user (-want +got):\n%s", diff)
			}
		})
	}
}

func TestAccountFileThatWouldBlockIsRefused(t *testing.T) {
	b := newBuilder(t, v1.PodSecurityContext{})
	must(t, os.Mkdir(b.rootfs.Path+"/etc", 0o755))
	must(t, unix.Mkfifo(b.rootfs.Path+"/etc/passwd", 0o644))
	if err := b.setUser(); err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("got %v", err)
	}
}

func TestCapabilities(t *testing.T) {
	type list = []v1.Capability
	for _, c := range []struct {
		asked v1.Capabilities
		want  string
	}{
		{v1.Capabilities{}, "CAP_CHOWN CAP_KILL"},
		{v1.Capabilities{Add: list{"net_admin"}, Drop: list{"CAP_KILL"}}, "CAP_CHOWN CAP_NET_ADMIN"},
		{v1.Capabilities{Add: list{"KILL"}, Drop: list{"ALL"}}, "CAP_KILL"},
		{v1.Capabilities{Add: list{"all"}, Drop: list{"CHOWN"}}, "CAP_KILL CAP_NET_ADMIN"},
	} {
		b := newBuilder(t, v1.PodSecurityContext{})
		b.runtime.facts.capabilities, b.security.Capabilities = []string{"CAP_CHOWN", "CAP_KILL", "CAP_NET_ADMIN"}, &c.asked
		if got := strings.Join(b.capabilities(), " "); got != c.want {
			t.Errorf("%v: got %s, want %s", c.asked, got, c.want)
		}
	}
}

func TestSubPathStaysInsideItsVolume(t *testing.T) {
	isolate.Need(t)
	outside, volume := t.TempDir(), t.TempDir()
	put(t, outside+"/file", "the host's")
	put(t, volume+outside+"/file", "the volume's")
	must(t, os.Symlink(outside, volume+"/absolute"))
	must(t, os.Symlink("../../../../../../../.."+outside, volume+"/relative"))
	for _, subPath := range []string{"absolute/file", "relative/file", "absolute/made", "relative/made"} {
		b := newBuilder(t, v1.PodSecurityContext{})
		if _, _, err := b.pin(t.Context(), volume, subPath, "pin", mount.BindTree); err == nil {
			t.Errorf("%s was mounted", subPath)
		}
		must(t, mount.Remove(b.dirs.run))
	}
	if exists(outside+"/made") || !exists(volume+outside+"/file") {
		t.Error("a folder was made outside the volume, or the clean-up reached into it")
	}
}

func TestRemovingABindLeavesTheHostsMounts(t *testing.T) {
	isolate.Need(t)
	b, volume := newBuilder(t, v1.PodSecurityContext{}), t.TempDir()
	must(t, mount.EnsureTmpfs(volume+"/sub/disk", 0, ""))
	t.Cleanup(func() { must(t, mount.Remove(volume)) })
	put(t, volume+"/sub/disk/file", "data")
	_, _, err := b.pin(t.Context(), volume, "sub", "pin", mount.BindTree)
	must(t, err)
	must(t, mount.Remove(b.dirs.run))
	if !exists(volume + "/sub/disk/file") {
		t.Error("the host's mount went with the bind")
	}
}

func TestRemovingABindLeavesAMountThatTheHostMadeOnTopOfIt(t *testing.T) {
	isolate.Need(t)
	b, volume := newBuilder(t, v1.PodSecurityContext{}), t.TempDir()
	must(t, mount.EnsureTmpfs(volume, 0, ""))
	t.Cleanup(func() { must(t, mount.Remove(volume)) })
	must(t, unix.Mount("", volume, "", unix.MS_SHARED, ""))
	_, _, err := b.pin(t.Context(), volume, "disk", "pin", mount.BindTree)
	must(t, err)
	must(t, mount.EnsureTmpfs(volume+"/disk", 0, ""))
	put(t, volume+"/disk/file", "data")
	must(t, mount.Remove(b.dirs.run))
	if !exists(volume + "/disk/file") {
		t.Error("the host's mount went with the bind")
	}
}

func TestSysctlsNeedAllowingAndANamespace(t *testing.T) {
	for _, c := range []struct {
		name        string
		hostNetwork bool
		want        string
	}{
		{"kernel/shm_rmid_forced", false, ""},
		{"net.core.somaxconn", false, ""},
		{"kernel.msgmax", false, "not allowlisted"},
		{"net.core.somaxconn", true, "host net"},
		{"vm.swappiness", false, "not in a namespace"},
	} {
		pod := &v1.Pod{Spec: v1.PodSpec{HostNetwork: c.hostNetwork, SecurityContext: &v1.PodSecurityContext{Sysctls: []v1.Sysctl{{Name: c.name}}}}}
		if err := sysctls.Check(pod, []string{"net.core.*", "vm.swappiness"}); (err != nil) != (c.want != "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", c.name, err, c.want)
		}
	}
}

func TestEngineIsOneThatWorksHere(t *testing.T) {
	for _, c := range []struct {
		installed, asked string
		hybrid           bool
		want             string
	}{
		{"crun runc", "", false, "/crun"},
		{"crun runc", "", true, "/runc"},
		{"runc", "", false, "/runc"},
		{"crun", "", true, "install runc"},
		{"crun runc", "crun", true, "hybrid cgroup layout"},
		{"", "", false, "neither crun nor runc"},
		{"crun", "youki", false, "VKUBELET_OCI_RUNTIME=youki"},
	} {
		dir := t.TempDir()
		for name := range strings.FieldsSeq(c.installed) {
			must(t, os.WriteFile(filepath.Join(dir, name), nil, 0o755))
		}
		t.Setenv("PATH", dir)
		got, err := findEngine(c.asked, c.hybrid)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestFSGroupReachesFilesOfAnyName(t *testing.T) {
	volume := t.TempDir()
	file := volume + "/caf\xe9/menu"
	put(t, file, "")
	change := fsGroupChange{gid: os.Getgid(), progress: func() {}}
	must(t, change.apply(t.Context(), volume, false))
	info, err := os.Stat(file)
	must(t, err)
	if info.Mode()&0o660 != 0o660 {
		t.Errorf("the group cannot write: %v", info.Mode())
	}
}
