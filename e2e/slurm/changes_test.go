package slurm

import (
	"fmt"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestChangesReachARunningJob(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := withLimit(n.pod("changed", idle), v1.ResourceCPU, "1")
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod = n.Run(pod)

	n.Kubectl("debug", pod.Name, "--container=debugger", "--image="+site.busybox, "--profile=baseline", "--", "sleep", "600")
	n.Await(pod, "run its ephemeral container", func(pod *v1.Pod) bool {
		return slices.ContainsFunc(pod.Status.EphemeralContainerStatuses, func(c v1.ContainerStatus) bool { return c.State.Running != nil })
	})
	for _, event := range n.Events.Latest() {
		if event.Object.Type == v1.EventTypeWarning {
			t.Errorf("a warning, though nothing failed: %s", event.Object.Message)
		}
	}

	n.Patch(pod, `{"spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": "2"}, "requests": {"cpu": "2"}}}]}}`, "resize")
	resized := n.Await(pod, "show that it cannot be resized", func(pod *v1.Pod) bool {
		return harness.PodCondition(pod, v1.PodResizeInProgress).Reason == v1.PodReasonError
	})
	expect.Equal(t, "its CPUs", harness.StatusOf(resized, "main").Resources.Limits.Cpu().String(), "1")

	const setImage = `{"spec": {"containers": [{"name": "main", "image": %q}]}}`
	n.Patch(pod, fmt.Sprintf(setImage, site.busybox+"-absent"))
	n.AwaitEvent(pod, "BackOff")
	n.Await(pod, "be unready with no image", harness.NotReady)
	n.Patch(pod, fmt.Sprintf(setImage, site.busybox))
	restarted := n.Await(pod, "be Ready with its image", harness.Ready)
	expect.Equal(t, "its restarts", harness.StatusOf(restarted, "main").RestartCount, int32(1))
	expect.Equal(t, "its jobs", n.jobStates(pod), []string{"RUNNING"})
}
