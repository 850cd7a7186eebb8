package e2e

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func requesting(pod *v1.Pod, name v1.ResourceName, amount string) *v1.Pod {
	list := v1.ResourceList{name: resource.MustParse(amount)}
	mainOf(pod).Resources = v1.ResourceRequirements{Requests: list, Limits: list}
	return pod
}

// refused creates a pod that must fail, with an event, and returns its status.
func (n *node) refused(pod *v1.Pod) v1.PodStatus {
	n.t.Helper()
	pod = n.await(n.create(pod), "be refused", finished)
	equal(n.t, "phase", pod.Status.Phase, v1.PodFailed)
	if pod.Status.Reason == "" {
		n.t.Fatalf("pod %s has no reason", pod.Name)
	}
	equal(n.t, "event type", n.awaitEvent(pod, pod.Status.Reason).Type, v1.EventTypeWarning)
	return pod.Status
}

func TestAdmissionChecksFit(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_CPU=2", "VKUBELET_MEMORY=1Gi", "VKUBELET_PODS=2")
	first := n.run(requesting(n.pod("first", "await done"), "cpu", "1500m"))
	equal(t, "reason", n.refused(requesting(n.pod("cpu", idle), "cpu", "1")).Reason, "OutOfcpu")
	equal(t, "reason", n.refused(requesting(n.pod("memory", idle), "memory", "2Gi")).Reason, "OutOfmemory")
	n.run(n.pod("second", idle))
	equal(t, "reason", n.refused(n.pod("third", idle)).Reason, "OutOfpods")

	n.release("done")
	n.await(first, "finish", finished)
	n.run(requesting(n.pod("in-the-freed-room", idle), "cpu", "1500m"))
}

func TestAdmissionChecksAffinityAndOS(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	selector := n.pod("selector", idle)
	selector.Spec.NodeSelector = map[string]string{"disk": "ssd"}
	equal(t, "reason", n.refused(selector).Reason, "NodeAffinity")

	affinity := n.pod("affinity", idle)
	affinity.Spec.Affinity = &v1.Affinity{NodeAffinity: &v1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: providerKey, Operator: v1.NodeSelectorOpDoesNotExist}},
		}}},
	}}
	equal(t, "reason", n.refused(affinity).Reason, "NodeAffinity")

	windows := n.pod("windows", idle)
	windows.Spec.OS = &v1.PodOS{Name: v1.Windows}
	equal(t, "reason", n.refused(windows).Reason, "PodOSNotSupported")
}

func TestAdmissionNamesTheFieldThatCannotBeHonoured(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	volume := func(source v1.VolumeSource) func(*v1.Pod) {
		return func(pod *v1.Pod) { mount(pod, "volume", source) }
	}
	for field, change := range map[string]func(*v1.Pod){
		"command":    func(pod *v1.Pod) { mainOf(pod).Command = nil },
		"privileged": func(pod *v1.Pod) { mainOf(pod).SecurityContext = &v1.SecurityContext{Privileged: new(true)} },
		"runAsUser": func(pod *v1.Pod) {
			pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(n.FirstUID + 500))}
		},
		"hostPath":              volume(v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: n.scratch("")}}),
		"persistentVolumeClaim": volume(v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}),
		"medium":                volume(v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}),
		"readOnly": func(pod *v1.Pod) {
			mount(pod, "volume", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
			mainOf(pod).VolumeMounts[0].ReadOnly = true
		},
	} {
		t.Run(field, func(t *testing.T) {
			pod := n.pod("", "note ran yes")
			pod.GenerateName = "refused-"
			change(pod)
			contains(t, "the message", n.in(t).refused(pod).Message, field)
		})
	}
	equal(t, "a refused pod ran", exists(n.scratch("ran")), false)
}
