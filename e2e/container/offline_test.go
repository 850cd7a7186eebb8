package container

import (
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestContainerRestartsWithItsInputsUnderAnAgentThatStartedOffline(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	n.SetSecret("vault", map[string]string{"WORD": "sesame"})
	n.SetConfigMap("settings", map[string]string{"colour": "green"})
	pod := n.pod(`note runs "$WORD:$(cat /colour):$(hostname -i):$KUBERNETES_SERVICE_PORT"; await crash; rm "$SCRATCH/crash"; exit 3`)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.Mount(pod, "colour", harness.ConfigMapVolume("settings"))
	lastMount(pod).MountPath, lastMount(pod).SubPath = "/colour", "colour"
	main := harness.MainOf(pod)
	main.ImagePullPolicy = v1.PullAlways
	main.EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("vault")}}}
	pod = n.Run(pod)
	first := n.Notes("runs", 1)[0]
	expect.Contains(t, "the first run's inputs", first, "sesame:green:"+pod.Status.PodIP)

	n.Proxy.Cut()
	n.Kill()
	n.Launch()
	n.Release("crash")
	expect.Equal(t, "the runs' inputs", n.Notes("runs", 2), []string{first, first})

	n.Proxy.Restore()
	after := n.Await(pod, "report its restart", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	expect.Equal(t, "restarts", harness.StatusOf(after, "main").RestartCount, 1)
	expect.Equal(t, "its address", after.Status.PodIP, pod.Status.PodIP)
}

func TestMemoryPressureEvictsUnderAnAgentThatStartedOffline(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.Run(n.pod("trap 'note life term; exit 0' TERM; note life start; sleep 3600 & wait"))
	n.Notes("life", 1)

	n.Proxy.Cut()
	n.Kill()
	n.Env = append(n.Env, fmt.Sprint("VKUBELET_EVICTION_MEMORY=", n.Object().Status.Capacity.Memory().Value()-16<<20))
	n.Launch()
	expect.Equal(t, "its life", n.Notes("life", 2), []string{"start", "term"})
	n.Proxy.Restore()
	n.expectEviction(pod, "low on resource: memory")
}

func TestPrivateImageRestartsInAnOutageThoughAnEarlierAgentReadItsPullSecret(t *testing.T) {
	t.Parallel()
	authority, err := controlplane.NewAuthority("private")
	expect.NoError(t, err)
	host := front(t, authority, "pod")
	pushAs(t, "outage:1", marked(t, "outage"))
	n := newNode(t)
	n.Env = append(n.Env, "VKUBELET_REGISTRY_CA="+n.write("registry-ca.crt", string(authority.PEM)))
	n.Start()
	_, err = n.Admin.CoreV1().Secrets(n.Name).Create(t.Context(), &v1.Secret{
		ObjectMeta: harness.Named("pull"), Type: v1.SecretTypeDockerConfigJson,
		StringData: map[string]string{v1.DockerConfigJsonKey: dockerConfig(host, "pod")},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	pod := n.podOf(host+"/outage:1", `note runs "$(cat /mark)"; await crash; rm "$SCRATCH/crash"; exit 3`)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.ImagePullSecrets = []v1.LocalObjectReference{harness.Ref("pull")}
	harness.MainOf(pod).ImagePullPolicy = v1.PullIfNotPresent
	n.Run(pod)
	n.Crash()
	n.Start()
	// The old pod is synced before a new one has run.
	n.Run(n.pod(harness.Idle))

	n.Proxy.Cut()
	n.Release("crash")
	expect.Equal(t, "the runs' images", n.Notes("runs", 2), []string{"outage", "outage"})
	n.Proxy.Restore()
}
