package balancer

import (
	"maps"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestWarnsOfThePodsThatLoseAPort(t *testing.T) {
	c := &cluster{}
	c.host("a", "10.0.0.1")
	c.service("web", 80).Spec.Selector = map[string]string{"app": "web"}
	local(c.service("unpublished", 81))
	c.settle(t)
	for name, tc := range map[string]struct {
		change func(*v1.Pod, *v1.ContainerPort)
		warns  bool
	}{
		"a host port":             {func(*v1.Pod, *v1.ContainerPort) {}, true},
		"at the node's address":   {func(_ *v1.Pod, p *v1.ContainerPort) { p.HostIP = "10.0.0.1" }, true},
		"at every address":        {func(_ *v1.Pod, p *v1.ContainerPort) { p.HostIP = "0.0.0.0" }, true},
		"on loopback":             {func(_ *v1.Pod, p *v1.ContainerPort) { p.HostIP = "127.0.0.1" }, false},
		"of another protocol":     {func(_ *v1.Pod, p *v1.ContainerPort) { p.Protocol = v1.ProtocolUDP }, false},
		"that is not published":   {func(_ *v1.Pod, p *v1.ContainerPort) { p.HostPort = 81 }, false},
		"in the pod's network":    {func(_ *v1.Pod, p *v1.ContainerPort) { p.HostPort = 0 }, false},
		"in the host's network":   {func(pod *v1.Pod, p *v1.ContainerPort) { p.HostPort, pod.Status.PodIP = 0, "10.0.0.1" }, true},
		"of a pod that has ended": {func(pod *v1.Pod, _ *v1.ContainerPort) { pod.Status.Phase = v1.PodFailed }, false},
		"of the Service's pod":    {func(pod *v1.Pod, _ *v1.ContainerPort) { pod.Labels["app"] = "web" }, false},
		"of its like elsewhere":   {func(pod *v1.Pod, _ *v1.ContainerPort) { pod.Labels["app"], pod.Namespace = "web", "other" }, true},
	} {
		pod := &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "pod", Labels: map[string]string{}},
			Spec:       v1.PodSpec{Containers: []v1.Container{{Ports: []v1.ContainerPort{{ContainerPort: 80, HostPort: 80, Protocol: v1.ProtocolTCP}}}}},
			Status:     v1.PodStatus{HostIP: "10.0.0.1", PodIP: "10.244.0.2"},
		}
		tc.change(pod, &pod.Spec.Containers[0].Ports[0])
		equal(t, name, tc.warns, len(c.view().warningsFrom("a", "", []*localPod{trimPod(pod)})) > 0)
	}
}

func TestOneNodeWarnsOfAStrandedClaimAndAgainAtTheDeletion(t *testing.T) {
	c := &cluster{}
	c.host("a", "10.0.0.1")
	c.host("b", "10.0.0.2")
	claimant, web := c.remote("r"), c.service("web", 80)
	c.pod(web, "r", "ready")
	c.settle(t)
	from := func(node string) []string { return slices.Collect(maps.Keys(c.view().warningsFrom(node, "", nil))) }
	equal(t, "with the claimant Ready", nil, from("a"))
	setReady(claimant, false)
	const lead = "is mirrored by r, which is not a Ready cluster node with the gate on, so it cannot "
	equal(t, "from the writer", []string{lead + "change or go"}, from("a"))
	equal(t, "from another", nil, from("b"))
	web.DeletionTimestamp = new(metav1.Now())
	equal(t, "at the deletion", []string{lead + "finish its deletion"}, from("a"))
}
