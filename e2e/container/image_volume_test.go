package container

import (
	"encoding/json"
	"path/filepath"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

func TestImageVolumesOfEveryKind(t *testing.T) {
	long(t)
	t.Parallel()
	authority, err := controlplane.NewAuthority("private")
	expect.NoError(t, err)
	private := front(t, authority, "pod")
	n := newNode(t)
	n.Env = append(n.Env, "VKUBELET_REGISTRY_CA="+n.write("registry-ca.crt", string(authority.PEM)))
	n.Start()
	files := registry.Files{"/dir/name": registry.Text("data"), "/link": {Link: "/dir"}, "/out": {Link: "../../../../../../../../../../etc"}}
	data := pushData(t, n.Name+":1", files)
	with := func(n node, source v1.VolumeSource, script string) *v1.Pod {
		pod := n.pod(script)
		harness.Mount(pod, "data", source)
		return pod
	}

	t.Run("SubPaths", func(t *testing.T) {
		n := n.in(t)
		for subPath, want := range map[string]string{"none": "no such file", "out": "no such file", "dir/name": "only directory subpath"} {
			pod := with(n, fromImage(data, ""), "true")
			lastMount(pod).SubPath = subPath
			expect.Contains(t, "the message", n.waits(n.Create(pod), "CreateContainerError"), "failed to ensure image subpath", want)
		}
		pod := with(n, fromImage(data, ""), "cat /data/name; echo; touch /data/inner/new; ls /data/inner")
		lastMount(pod).SubPath = "link"
		harness.Mount(pod, "inner", emptyDir())
		lastMount(pod).MountPath = "/data/inner"
		n.prints(pod, "data", "new")
		n.prints(with(n, fromImage(data, ""), "ls /data/dir"), "name")
	})
	t.Run("UserNamespace", func(t *testing.T) {
		n := n.in(t)
		if !*n.Object().Status.RuntimeHandlers[0].Features.UserNamespaces {
			t.Skip("the node has no user namespaces")
		}
		own := pushData(t, n.Name+"-own:1", registry.Files{"/dir/key": {Data: []byte("root's"), Mode: 0o600}})
		pod := with(n, fromImage(own, ""), `stat -c %u /data/dir/key; cat /part/key; echo; touch /data/new 2>&1 | grep -o Read-only`)
		pod.Spec.HostUsers = new(false)
		harness.MainOf(pod).VolumeMounts = append(harness.MainOf(pod).VolumeMounts, v1.VolumeMount{Name: "data", MountPath: "/part/", SubPath: "dir"})
		n.prints(pod, "0", "root's", "Read-only")
	})
	t.Run("PullSecrets", func(t *testing.T) {
		n := n.in(t)
		pushData(t, n.Name+"-private:1", registry.Files{"/name": registry.Text("private")})
		reference := private + "/" + n.Name + "-private:1"
		_, err := n.Admin.CoreV1().Secrets(n.Name).Create(t.Context(), &v1.Secret{
			ObjectMeta: harness.Named("pull"), Type: v1.SecretTypeDockerConfigJson,
			StringData: map[string]string{v1.DockerConfigJsonKey: dockerConfig(private, "pod")},
		}, metav1.CreateOptions{})
		expect.NoError(t, err)
		allowed := with(n, fromImage(reference, ""), "cat /data/name")
		allowed.Spec.ImagePullSecrets = []v1.LocalObjectReference{harness.Ref("pull")}
		n.prints(allowed, "private")

		other := n.Create(with(n, fromImage(reference, ""), "true"))
		expect.Contains(t, "the message", n.waits(other, "ImagePullBackOff"), `Back-off pulling image "`+reference)
		expect.Equal(t, "the container of the event", n.AwaitEvent(other, "Pulling").InvolvedObject.FieldPath, "")
	})
	t.Run("Artifacts", func(t *testing.T) {
		n := n.in(t)
		// An image's config is enough, though it names no platform.
		layer, err := files.Tar()
		expect.NoError(t, err)
		bare, err := mutate.AppendLayers(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), layer)
		expect.NoError(t, err)
		n.prints(with(n, fromImage(push(t, bare), ""), "cat /data/dir/name"), "data")
		n.prints(with(n, fromImage(push(t, empty.Image), ""), "ls /data | wc -l"), "0")

		chart := push(t, mutate.ConfigMediaType(bare, "application/vnd.cncf.helm.config.v1+json"))
		expect.Contains(t, "the message", n.waits(n.Create(with(n, fromImage(chart, ""), "true")), "ImagePullBackOff"), "helm.config")
	})
	t.Run("Imported", func(t *testing.T) {
		n := n.in(t)
		const reference = "example.com/volume:1"
		pod := n.Create(with(n, fromImage(reference, v1.PullNever), "cat /data/mark"))
		expect.Contains(t, "the message", n.waits(pod, "ErrImageNeverPull"), reference)
		archive := filepath.Join(t.TempDir(), "image.tar")
		expect.NoError(t, tarball.WriteToFile(archive, name.MustParseReference(reference), marked(t, "imported")))
		harness.Succeed(t, n.Subcommand("images", "import", archive))
		expect.Contains(t, "its output", n.Logs(n.Await(pod, "finish", harness.Finished)), "imported")
	})
}

func TestAnEnvFileThatIsNoPlainFileOrHoldsASecret(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t)
	n.Start()
	reading := func(prepare string) *v1.Pod {
		pod := n.pod(`echo "$WORD"`)
		pod.Spec.InitContainers = []v1.Container{n.container("init", "cd /env; "+prepare)}
		harness.Mount(pod, "env", emptyDir())
		harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, fromFile("WORD", "vars", false))
		return pod
	}
	for prepare, want := range map[string]string{
		"mkfifo vars":           "not a regular file",
		"mknod vars c 1 5":      "not a regular file",
		"truncate -s 100G vars": "at most 1 MiB",
		"echo OTHER=1 >vars":    `key "WORD" not found`,
		"ln -s " + n.write("host.env", "WORD=host") + " vars": "no such file",
	} {
		expect.Contains(t, "after "+prepare+", the message", n.waits(n.Create(reading(prepare)), "CreateContainerConfigError"), want)
	}

	secret := reading("echo WORD=ses$((1))me >vars")
	harness.MainOf(secret).Command = []string{"$(WORD)"}
	status, err := json.Marshal(n.Await(n.Create(secret), "fail", harness.Finished).Status)
	expect.NoError(t, err)
	expect.Contains(t, "the status", string(status), "StartError")
	expect.Lacks(t, "the status and the log", string(status)+n.AgentLog(), "ses1me")
}
