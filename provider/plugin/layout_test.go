package plugin

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// view is what a container sees: each file's mode and content, by its path.
type view map[string]string

func (v view) put(t *testing.T, at string, mode int32, data []byte) {
	if _, taken := v[at]; taken {
		t.Errorf("two files are mounted on %s", at)
	}
	v[at] = fmt.Sprintf("%o %s", mode, data)
}

// slurmView mounts as interLink's Slurm plugin does.
func slurmView(t *testing.T, request createRequest, container int) view {
	seen, objects := view{}, request.Containers[container]
	for _, mount := range request.Pod.Spec.Containers[container].VolumeMounts {
		volume, data := podspec.Volume(request.Pod, mount.Name), map[string][]byte{}
		var mode int32
		switch {
		case volume.Secret != nil:
			i := slices.IndexFunc(objects.Secrets, func(s secret) bool { return s.Metadata.Name == volume.Secret.SecretName })
			data, mode = objects.Secrets[i].Data, *volume.Secret.DefaultMode
		case volume.ConfigMap != nil:
			i := slices.IndexFunc(objects.ConfigMaps, func(m configMap) bool { return m.Metadata.Name == volume.ConfigMap.Name })
			for key, text := range objects.ConfigMaps[i].Data {
				if !strings.Contains(text, "\n") {
					text = strings.ReplaceAll(text, `\n`, "\n")
				}
				data[key], mode = []byte(text), *volume.ConfigMap.DefaultMode
			}
		}
		for key, content := range data {
			if strings.Contains(key, "/") {
				t.Errorf("the plugin cannot write the key %q", key)
			}
			if mount.SubPath != "" {
				key = ""
			}
			seen.put(t, path.Join(mount.MountPath, key), mode, content)
		}
	}
	return seen
}

// remoteObject is the name and the kind under which the Kubernetes plugin keeps an object.
type remoteObject struct {
	secret bool
	name   string
}

func remoteName(pod *v1.Pod, isSecret bool, name string) remoteObject {
	name += "-" + string(pod.UID)
	return remoteObject{isSecret, name[:min(len(name), 63)]}
}

// remoteObjects creates the objects as interLink's Kubernetes plugin does.
func remoteObjects(t *testing.T, request createRequest) map[remoteObject]map[string][]byte {
	objects := map[remoteObject]map[string][]byte{}
	create := func(isSecret bool, meta metav1.ObjectMeta, data map[string][]byte) {
		name := remoteName(request.Pod, isSecret, meta.Name)
		if objects[name] != nil || meta.UID == "" || !strings.Contains(name.name, string(request.Pod.UID[:8])) {
			t.Errorf("%+v is sent twice, has no UID, or may be another pod's", name)
		}
		for key := range data {
			if len(validation.IsConfigMapKey(key)) > 0 {
				t.Errorf("%q cannot be a key", key)
			}
		}
		objects[name] = data
	}
	for _, c := range request.Containers {
		for _, s := range c.Secrets {
			create(true, s.Metadata, s.Data)
		}
		for _, m := range c.ConfigMaps {
			data := map[string][]byte{}
			maps.Copy(data, m.BinaryData)
			for key, text := range m.Data {
				data[key] = []byte(text)
			}
			create(false, m.Metadata, data)
		}
	}
	return objects
}

// kubernetesView mounts as the Kubernetes plugin's kubelet does.
func kubernetesView(t *testing.T, request createRequest, container int) view {
	seen, objects := view{}, remoteObjects(t, request)
	for _, mount := range request.Pod.Spec.Containers[container].VolumeMounts {
		volume := podspec.Volume(request.Pod, mount.Name)
		var items []v1.KeyToPath
		var mode *int32
		switch {
		case volume.Secret != nil:
			items, mode = volume.Secret.Items, volume.Secret.DefaultMode
		case volume.ConfigMap != nil:
			items, mode = volume.ConfigMap.Items, volume.ConfigMap.DefaultMode
		default:
			continue
		}
		data := objects[remoteName(request.Pod, volume.Secret != nil, objectName(volume))]
		if items == nil {
			for key := range data {
				items = append(items, v1.KeyToPath{Key: key, Path: key, Mode: mode})
			}
		}
		for _, item := range items {
			if rest, shown := strings.CutPrefix(item.Path, mount.SubPath); shown {
				seen.put(t, path.Join(mount.MountPath, rest), *item.Mode, data[item.Key])
			}
		}
	}
	return seen
}

func TestFilesArriveAsUnderTheKubelet(t *testing.T) {
	t.Parallel()
	file := func(path, data string, mode fs.FileMode) provider.File {
		return provider.File{Path: path, Data: []byte(data), Mode: mode}
	}
	long := v1.LocalObjectReference{Name: strings.Repeat("n", 70)}
	someOf := v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: long, Items: []v1.KeyToPath{{}}}}
	volumes := []struct {
		name   string
		source v1.VolumeSource
		files  []provider.File
	}{
		{"login", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "login"}}, []provider.File{file("password", "hunter2", 0o400), file("user", "ali", 0o400)}},
		{"long", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: long}}, []provider.File{file("k", "v", 0o644)}},
		{"binary", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "login"}}}, []provider.File{file("blob", "\xff", 0o644)}},
		{"escape", someOf, []provider.File{file("format", `%s\n`, 0o644)}},
		{"nested", someOf, []provider.File{file("a/b", "1", 0o600), file("a/c/b", "2", 0o600), file("a_b", "3", 0o600)}},
		{"modes", someOf, []provider.File{file("hosts", "h", 0o444), file("run+1.sh", "r", 0o555)}},
		{"token", tokenVolume(), []provider.File{file("token", "t", 0o644)}},
	}
	want := view{
		"/login/password": "400 hunter2", "/login/user": "400 ali", "/long/k": "644 v", "/binary/blob": "644 \xff", "/escape/format": `644 %s\n`,
		"/nested/a/b": "600 1", "/nested/a/c/b": "600 2", "/nested/a_b": "600 3", "/modes/hosts": "444 h", "/modes/run+1.sh": "555 r",
		"/token/token": "644 t", "/etc/user": "400 ali", "/sub/b": "600 1", "/sub/c/b": "600 2",
	}
	for d, views := range map[Dialect][]func(*testing.T, createRequest, int) view{
		Portable: {slurmView, kubernetesView}, Slurm: {slurmView}, Kubernetes: {kubernetesView},
	} {
		t.Run(string(d), func(t *testing.T) {
			b, agent := setUpAs(t, d)
			spec := newPod()
			for _, v := range volumes {
				withVolume(spec, v.name, v.source)
			}
			main := &spec.Spec.Containers[0]
			main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "login", MountPath: "/etc/user", SubPath: "user"},
				v1.VolumeMount{Name: "nested", MountPath: "/sub", SubPath: "a"}, v1.VolumeMount{Name: "login", MountPath: "/none", SubPath: "pass"})
			spec.Spec.Containers = append(spec.Spec.Containers, v1.Container{Name: "second", VolumeMounts: main.VolumeMounts})
			pod := agent.Add(spec)
			for _, v := range volumes {
				pod.Inputs.SetFiles(v.name, v.files...)
			}
			pod.Await("running", func(s provider.Status) bool { return s.Phase == v1.PodRunning })

			request := decode[createRequest](t, b.received("/create")[0])
			for _, see := range views {
				for i := range spec.Spec.Containers {
					if diff := cmp.Diff(want, see(t, request, i)); diff != "" {
						t.Error(diff)
					}
				}
			}

			if d == Portable && !slices.ContainsFunc(request.Containers[0].ConfigMaps, func(m configMap) bool { return m.Metadata.Name == "login" }) {
				t.Error("a plugin that reads no mounts would miss the binary ConfigMap")
			}
			if d == Kubernetes {
				failOver(t, agent)
			}
			pod.Stop(0)
			pod.AwaitFinished()
			left, deleted := remoteObjects(t, request), decode[*v1.Pod](t, b.received("/delete")[0])
			for _, volume := range deleted.Spec.Volumes {
				delete(left, remoteName(deleted, volume.Secret != nil, objectName(&volume)))
			}
			if len(left) > 0 {
				t.Errorf("/delete does not name %v", left)
			}
		})
	}
}

func decode[T any](t *testing.T, body string) (message T) {
	t.Helper()
	if err := json.Unmarshal([]byte(body), &message); err != nil {
		t.Fatal(err)
	}
	return message
}

func withMounts(source v1.VolumeSource, subPaths ...string) *v1.Pod {
	pod := newPod()
	pod.Spec.Volumes = []v1.Volume{{Name: "v", VolumeSource: source}}
	for i, subPath := range subPaths {
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, v1.VolumeMount{Name: "v", MountPath: fmt.Sprint("/", i), SubPath: subPath})
	}
	return pod
}

func TestSubPathsOfFoldersAreKeptApart(t *testing.T) {
	sent := mustResolve(t, Portable, withMounts(emptyDir("").VolumeSource, "a", "b", "a/"))
	if m := sent.Spec.Containers[0].VolumeMounts; m[0].Name == m[1].Name || m[0].Name != m[2].Name || m[0].SubPath != "" || podspec.Volume(sent, m[1].Name).EmptyDir == nil {
		t.Errorf("got %+v", m)
	}
	sent = mustResolve(t, Slurm, withMounts(v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: "/data"}}, "a/b", ""))
	for i, want := range []string{"/data/a/b", "/data"} {
		mount := sent.Spec.Containers[0].VolumeMounts[i]
		if got := podspec.Volume(sent, mount.Name).HostPath; got.Path != want || *got.Type != v1.HostPathDirectoryOrCreate || mount.SubPath != "" {
			t.Errorf("got %+v of %+v, want %s", mount, got, want)
		}
	}
}

func TestOuterMountComesFirst(t *testing.T) {
	pod := withMounts(emptyDir("").VolumeSource, "a", "b")
	pod.Spec.Containers[0].VolumeMounts[0].MountPath = "/1/inner"
	if got := mustResolve(t, Slurm, pod).Spec.Containers[0].VolumeMounts; got[0].MountPath != "/1" {
		t.Errorf("got %+v", got)
	}
}
