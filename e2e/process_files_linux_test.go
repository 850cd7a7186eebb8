package e2e

import (
	"os"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestConfinedPodWritesOnlyToItsWritableMounts(t *testing.T) {
	t.Parallel()
	for method, restrict := range map[string]func() error{"namespaces": nil, "landlock": func() error { return deny(false) }} {
		t.Run(method, func(t *testing.T) {
			t.Parallel()
			n := confiningNode(t)
			caches, err := agent.TempDir("caches")
			expect.NoError(t, err)
			t.Cleanup(func() { expect.NoError(t, os.RemoveAll(caches)) })
			expect.NoError(t, os.Chown(caches, int(n.User.Uid), -1))
			n.Env, n.Restrict = append(n.Env, "VKUBELET_ALLOWED_HOST_PATHS="+caches), restrict
			n.Start()
			n.SetSecret("secret", map[string]string{"key": "sesame\n"})

			pod := n.Pod("reader", `exec 2>/dev/null; cat data/file cache/file data/key; touch cache/../beside
				for path in data/file data/new cache/file cache/new out/file log; do echo more >>$path && echo wrote $path; done`)
			host := func(name string, kind v1.HostPathType) v1.VolumeSource {
				return v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: filepath.Join(caches, name), Type: &kind}}
			}
			harness.Mount(pod, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
			harness.Mount(pod, "cache", host("cache", v1.HostPathDirectoryOrCreate))
			harness.Mount(pod, "log", host("log", v1.HostPathFileOrCreate))
			pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "secret", VolumeSource: harness.SecretVolume("secret")})
			main, writer := harness.MainOf(pod), n.Container("writer", "echo one >data/file && echo two >cache/file")
			writer.VolumeMounts = main.DeepCopy().VolumeMounts
			pod.Spec.InitContainers = []v1.Container{writer}
			main.VolumeMounts[0].ReadOnly, main.VolumeMounts[1].ReadOnly = true, true
			main.VolumeMounts = append(main.VolumeMounts,
				v1.VolumeMount{Name: "cache", MountPath: "/out", SubPath: "out"},
				v1.VolumeMount{Name: "secret", MountPath: "/data/key", SubPath: "key"})
			n.Await(n.Create(pod), "finish", harness.Finished)
			expect.Equal(t, "output", n.Logs(pod), "one\ntwo\nsesame\nwrote out/file\nwrote log\n")
			expect.Equal(t, "a file beside the hostPath exists", exists(filepath.Join(caches, "beside")), false)
		})
	}
}
