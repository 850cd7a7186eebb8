package container

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

const tokenDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// lastMount is the one that harness.Mount last gave to the main container.
func lastMount(pod *v1.Pod) *v1.VolumeMount {
	mounts := harness.MainOf(pod).VolumeMounts
	return &mounts[len(mounts)-1]
}

func fileVolumes(t *testing.T, n node) {
	n.SetConfigMap("files", map[string]string{"key": "old\n"})
	n.SetSecret("files", map[string]string{"hidden": "secret\n"})
	pod := n.pod(`cat /config/key /secret/hidden /projected/key /projected/hidden /facts/namespace; echo; cat ` + tokenDir + `/namespace; echo; ` +
		access("/config") + access("/secret") + `until grep new /config/key; do sleep 0.1; done`)
	harness.Mount(pod, "config", harness.ConfigMapVolume("files"))
	harness.Mount(pod, "secret", harness.SecretVolume("files"))
	harness.Mount(pod, "facts", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
		{Path: "namespace", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.namespace"}},
	}}})
	harness.Mount(pod, "projected", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
		{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: harness.Ref("files")}},
		{Secret: &v1.SecretProjection{LocalObjectReference: harness.Ref("files")}},
	}}})
	pod = n.Run(pod)
	expect.Equal(t, "output", strings.Fields(n.AwaitLogs(pod, "ro\nro\n")), []string{"old", "secret", "old", "secret", n.Name, n.Name, "ro", "ro"})
	n.SetConfigMap("files", map[string]string{"key": "new\n"})
	expect.Equal(t, "phase", n.Await(pod, "see the change", harness.Finished).Status.Phase, v1.PodSucceeded)
}

func secretsStayOffDisk(t *testing.T, n node) {
	value := rand.String(30)
	n.SetSecret("off-disk", map[string]string{"key": value})
	pod := n.pod(idle)
	harness.Mount(pod, "secret", harness.SecretVolume("off-disk"))
	harness.MainOf(pod).EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("off-disk")}}}
	pod = n.Run(pod)
	expect.Equal(t, "file systems", n.exec(pod, "stat -f -c %T /secret "+tokenDir), "tmpfs\ntmpfs")
	expect.Equal(t, "variable", n.exec(pod, "echo $key"), value)
	// Other tests' files come and go, so find may fail; it stays on the state directory's own disk.
	holders, _ := exec.Command("find", n.StateDir(), "-xdev", "-type", "f", "-exec", "grep", "-lF", value, "{}", "+").Output()
	expect.Equal(t, "files on disk that hold the Secret", string(holders), "")
}

func tooManySecrets(t *testing.T, n node) {
	n.SetSecret("large", map[string]string{"key": strings.Repeat("x", 1<<20)})
	n.SetConfigMap("large", map[string]string{"key": strings.Repeat("x", 1<<20)})
	withMany := func(source v1.VolumeSource) *v1.Pod {
		pod := n.pod("echo started")
		harness.MainOf(pod).Resources.Limits = amounts("1", "32Mi")
		for i := range 33 {
			harness.Mount(pod, "v"+strconv.Itoa(i), source)
		}
		return pod
	}
	hog := n.Create(withMany(harness.SecretVolume("large")))
	expect.Contains(t, "event", n.AwaitEvent(hog, "FailedMount").Message, "do not fit in its tmpfs of 32Mi")
	n.prints(withMany(harness.ConfigMapVolume("large")), "started")
	n.remove(hog)
}

func nestedMounts(t *testing.T, n node) {
	n.SetConfigMap("outer", map[string]string{"key": "old\n"})
	n.SetSecret("inner", map[string]string{"key": "inner\n"})
	const show = "cat /outer/new/deep/key /outer/file /outer/covered /outer/conf/tls/key /outer/conf/tls/again /empty/a/b/key /empty/c/file /real/key /real/sub/key; "
	image := push(t, build(t, registry.Config{}, registry.Files{"/real/": {}, "/alias": {Link: "real"}}))
	pod := n.podOf(image, show+"cat /outer/conf/key; until grep new /outer/conf/key; do sleep 0.1; done; "+show+access("/empty"))
	outer := harness.ConfigMapVolume("outer")
	outer.ConfigMap.Items = []v1.KeyToPath{{Key: "key", Path: "conf/key"}, {Key: "key", Path: "covered"}}
	harness.Mount(pod, "outer", outer)
	harness.Mount(pod, "real", harness.SecretVolume("inner"))
	harness.Mount(pod, "inner", harness.SecretVolume("inner"))
	harness.Mount(pod, "empty", emptyDir())
	lastMount(pod).ReadOnly = true
	main := harness.MainOf(pod)
	for path, subPath := range map[string]string{
		"/outer/new/deep": "", "/outer/file": "key", "/outer/covered": "key", "/outer/conf/tls": "", "/outer/conf/tls/again": "key",
		"/empty/a/b": "", "/empty/c/file": "key", "/alias/sub": "",
	} {
		main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "inner", MountPath: path, SubPath: subPath})
	}
	pod = n.Run(pod)
	n.AwaitLogs(pod, "old\n")
	n.SetConfigMap("outer", map[string]string{"key": "new\n"})
	shown := strings.Repeat("inner\n", 9)
	expect.Equal(t, "output", n.AwaitLogs(pod, "ro\n"), shown+"old\nnew\n"+shown+"ro\n")
}

func recursiveReadOnly(t *testing.T, n node) {
	dir := t.TempDir()
	expect.NoError(t, os.Mkdir(dir+"/sub", 0o755))
	harness.Succeed(t, exec.Command("mount", "-t", "tmpfs", "tmpfs", dir+"/sub"))
	t.Cleanup(func() { harness.Succeed(t, exec.Command("umount", dir+"/sub")) })
	pod := n.pod(access("/plain/sub") + access("/possible/sub") + access("/enabled/sub") + access("/enabled/sub/inner"))
	for name, mode := range map[string]v1.RecursiveReadOnlyMode{
		"plain": v1.RecursiveReadOnlyDisabled, "possible": v1.RecursiveReadOnlyIfPossible, "enabled": v1.RecursiveReadOnlyEnabled,
	} {
		harness.Mount(pod, name, hostPath(dir))
		lastMount(pod).ReadOnly, lastMount(pod).RecursiveReadOnly = true, &mode
	}
	harness.Mount(pod, "inner", emptyDir())
	lastMount(pod).MountPath = "/enabled/sub/inner"
	n.prints(pod, "rw", "ro", "ro", "rw")
	n.remove(n.Get(pod))
	expect.Equal(t, "the host's mount is left", exists(dir+"/sub/inner"), true)
}

// The first run changes its volumes and fails, and the second finds them new.
func imageVolumes(t *testing.T, n node) {
	image := push(t, build(t,
		registry.Config{Volumes: map[string]struct{}{"/missing": {}, "/seeded": {}, "/seeded/nested": {}, "/kept": {}}},
		registry.Files{"/seeded/": {UID: 5, Mode: 0o700}, "/seeded/file": registry.Text("seed\n"), "/kept/hidden": registry.Text("")}))
	for _, readOnlyRoot := range []bool{false, true} {
		pod := n.podOf(image, `set -e; cat /seeded/file; stat -c '%u %a' /seeded; find /missing /seeded/nested /kept -type f
			echo changed | tee /seeded/file /missing/file /seeded/nested/file; [ -e /kept/ran ] || { touch /kept/ran; exit 1; }`)
		pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
		harness.MainOf(pod).SecurityContext.ReadOnlyRootFilesystem = &readOnlyRoot
		harness.Mount(pod, "kept", emptyDir())
		n.prints(pod, "seed", "5 700", "/kept/ran", "changed")
	}
}

func emptyDirs(_ *testing.T, n node) {
	pod := n.pod(`cat /disk/file /memory/file; stat -c %a /disk; stat -f -c %T /memory; echo $(($(stat -f -c '%b * %S' /memory) >> 20))`)
	pod.Spec.InitContainers = []v1.Container{n.container("init", "echo one >/disk/file; echo two >/memory/file")}
	harness.Mount(pod, "disk", emptyDir())
	harness.Mount(pod, "memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{
		Medium: v1.StorageMediumMemory, SizeLimit: new(resource.MustParse("3Mi")),
	}})
	n.prints(pod, "one", "two", "777", "tmpfs", "3")
}

func hostPaths(t *testing.T, n node) {
	typed := func(path string, kind v1.HostPathType) v1.VolumeSource {
		return v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: path, Type: &kind}}
	}
	file, made := n.write("host/file", "from the host\n"), n.path("host/made")
	pod := n.pod(`cat /file; echo from the pod >/made/file; (echo changed >/file) 2>/dev/null || echo read-only`)
	harness.Mount(pod, "made", typed(made, v1.HostPathDirectoryOrCreate))
	harness.Mount(pod, "file", typed(file, v1.HostPathFile))
	lastMount(pod).ReadOnly = true
	n.prints(pod, "from the host", "read-only")
	n.remove(n.Get(pod))
	expect.Equal(t, "the file after the pod", read(t, made+"/file"), "from the pod")

	pod = n.pod("true")
	harness.Mount(pod, "wrong", typed(file, v1.HostPathDirectory))
	expect.Contains(t, "event", n.AwaitEvent(n.Create(pod), "FailedMount").Message, "is not a directory")
}

func subPaths(_ *testing.T, n node) {
	n.SetConfigMap("sub", map[string]string{"key": "one key\n"})
	pod := n.pod(`cat /etc/single /linked/file; touch /expanded/new; ls /data/by/name`)
	pod.Spec.InitContainers = []v1.Container{n.container("init", "mkdir /data/real; echo through a link >/data/real/file; ln -s real /data/link")}
	harness.Mount(pod, "data", emptyDir())
	harness.Mount(pod, "config", harness.ConfigMapVolume("sub"))
	main := harness.MainOf(pod)
	main.Env = append(main.Env, v1.EnvVar{Name: "PART", Value: "name"})
	main.VolumeMounts = append(main.VolumeMounts,
		v1.VolumeMount{Name: "config", MountPath: "/etc/single", SubPath: "key"},
		v1.VolumeMount{Name: "data", MountPath: "/linked", SubPath: "link"},
		v1.VolumeMount{Name: "data", MountPath: "/expanded", SubPathExpr: "by/$(PART)"},
	)
	n.prints(pod, "one key", "through a link", "new")
}

func subPathLinks(t *testing.T, n node) {
	outside := filepath.Dir(n.write("outside/file", "not the pod's"))
	for _, c := range []struct{ target, subPath string }{
		{outside, "link"}, {outside, "link/file"}, {outside, "link/new"}, {strings.Repeat("../", 20) + outside, "link/new"},
	} {
		pod := n.pod("true")
		pod.Spec.InitContainers = []v1.Container{n.container("init", "ln -s "+c.target+" /data/link")}
		harness.Mount(pod, "data", emptyDir())
		lastMount(pod).SubPath = c.subPath
		pod = n.Create(pod)
		expect.Contains(t, "message", n.waits(pod, "CreateContainerConfigError"), "subPath")
		n.remove(pod)
	}
	left, err := filepath.Glob(outside + "/*")
	expect.NoError(t, err)
	expect.Equal(t, "the files outside", left, []string{outside + "/file"})
}

func propagation(t *testing.T, n node) {
	dir := t.TempDir()
	viewer := func(mode v1.MountPropagationMode, script string) *v1.Pod {
		pod := n.pod(script)
		harness.Mount(pod, "shared", hostPath(dir))
		lastMount(pod).MountPropagation = &mode
		harness.MainOf(pod).SecurityContext.Privileged = new(mode == v1.MountPropagationBidirectional)
		return pod
	}
	private, follower := n.Run(viewer(v1.MountPropagationNone, idle)), n.Run(viewer(v1.MountPropagationHostToContainer, idle))
	n.prints(viewer(v1.MountPropagationBidirectional,
		"mkdir /shared/sub && mount -t tmpfs tmpfs /shared/sub && echo mounted | tee /shared/sub/file"), "mounted")
	t.Cleanup(func() { harness.Succeed(t, exec.Command("umount", dir+"/sub")) })
	expect.Equal(t, "on the node", read(t, dir+"/sub/file"), "mounted")
	expect.Equal(t, "with HostToContainer", n.exec(follower, "ls /shared/sub"), "file")
	expect.Equal(t, "with None", n.exec(private, "ls /shared/sub"), "")
	n.remove(private, follower)
}

func claimed(name string) v1.VolumeSource {
	return v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
}

func claims(t *testing.T, n node) {
	for kind, source := range map[string]func(string) v1.PersistentVolumeSource{
		"local": func(dir string) v1.PersistentVolumeSource {
			return v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: dir}}
		},
		"host-path": func(dir string) v1.PersistentVolumeSource {
			return v1.PersistentVolumeSource{HostPath: hostPath(dir).HostPath}
		},
	} {
		dir := n.path("claimed-" + kind)
		expect.NoError(t, os.Mkdir(dir, 0o755))
		n.bind(kind, source(dir))
		writer := n.pod("echo kept >/data/file; echo written")
		harness.Mount(writer, "data", claimed(kind))
		if kind == "local" { // Only these are given to the fsGroup.
			writer.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(5)), FSGroup: new(int64(7))}
		}
		n.prints(writer, "written")
		n.remove(n.Get(writer))
		expect.Equal(t, "the file on the node", read(t, dir+"/file"), "kept")

		reader, volume := n.pod("cat /data/file; "+access("/data")), claimed(kind)
		volume.PersistentVolumeClaim.ReadOnly = true
		harness.Mount(reader, "data", volume)
		n.prints(reader, "kept", "ro")
	}
}

func volumeGroup(t *testing.T, n node) {
	n.bind("group", v1.PersistentVolumeSource{HostPath: hostPath(n.path("group")).HostPath})
	patch := []byte(`{"metadata": {"annotations": {"pv.beta.kubernetes.io/gid": "1234"}}}`)
	_, err := n.Admin.CoreV1().PersistentVolumes().Patch(t.Context(), n.Name+"-group", types.MergePatchType, patch, metav1.PatchOptions{})
	expect.NoError(t, err)
	pod := n.pod("id -G")
	pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(5)), RunAsGroup: new(int64(6))}
	harness.Mount(pod, "data", claimed("group"))
	n.prints(pod, "6 1234")
}

// bind makes a volume on this node, and a claim of it.
func (n node) bind(claim string, source v1.PersistentVolumeSource) {
	n.T.Helper()
	name, size := n.Name+"-"+claim, v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Mi")}
	modes := []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce}
	_, err := n.Admin.CoreV1().PersistentVolumes().Create(n.T.Context(), &v1.PersistentVolume{
		ObjectMeta: harness.Named(name),
		Spec: v1.PersistentVolumeSpec{
			PersistentVolumeSource: source, Capacity: size, AccessModes: modes,
			NodeAffinity: &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
				MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelHostname, Operator: v1.NodeSelectorOpIn, Values: []string{n.Name}}},
			}}}},
		},
	}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	_, err = n.Admin.CoreV1().PersistentVolumeClaims(n.Name).Create(n.T.Context(), &v1.PersistentVolumeClaim{
		ObjectMeta: harness.Named(claim),
		Spec:       v1.PersistentVolumeClaimSpec{VolumeName: name, AccessModes: modes, Resources: v1.VolumeResourceRequirements{Requests: size}},
	}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
}
