package container

import (
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"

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
