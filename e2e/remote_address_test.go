package e2e

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/provider"
)

// shownAddress is the address that a pod has in its condition, in place of its status.
func shownAddress(pod *v1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == provider.RemoteAddressCondition {
			return condition.Message
		}
	}
	return ""
}

func TestRemoteAddressIsPublishedOnlyIfRouted(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n := r.StartHome("VKUBELET_REMOTE_ALLOW_HOST_ACCESS=true")
	restart := func(routed string) {
		n.Stop()
		n.Env = append(n.Env, "VKUBELET_PODS_ROUTED="+routed)
		n.Start()
	}
	early, onHost := n.Pod("early", harness.Idle), n.Pod("on-host", harness.Idle)
	onHost.Spec.HostNetwork = true
	early, onHost = n.Run(early), n.Run(onHost)
	twin := r.AwaitTwin(t, early, "be Ready", harness.Ready)
	for _, pod := range []*v1.Pod{early, onHost} {
		expect.Equal(t, "the address in the condition of "+pod.Name, shownAddress(pod), twin.Status.PodIP)
		expect.Contains(t, "the event", n.AwaitEvent(pod, "PodsNotRouted").Message, twin.Status.PodIP, "VKUBELET_PODS_ROUTED=true")
		for _, version := range n.PodHistory.Of(pod.UID) {
			expect.Equal(t, "the address that "+pod.Name+" published", version.Status.PodIP, "")
		}
	}

	restart("true")
	early = n.Await(early, "publish its address", func(pod *v1.Pod) bool { return pod.Status.PodIP == twin.Status.PodIP })
	expect.Equal(t, "the address left in the condition", shownAddress(early), "")
	published := len(n.PodHistory.Of(early.UID))

	restart("false")
	expect.Equal(t, "the address of a new pod", n.Run(n.Pod("late", harness.Idle)).Status.PodIP, "")
	n.Delete(early)
	n.AwaitGone(early)
	for _, version := range n.PodHistory.Of(early.UID)[published:] {
		expect.Equal(t, "the address of the adopted pod", version.Status.PodIP, twin.Status.PodIP)
	}
}
