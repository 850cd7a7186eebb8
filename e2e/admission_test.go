package e2e

import (
	"fmt"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestAdmissionChecksFit(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_CPU=2", "VKUBELET_MEMORY=1Gi", "VKUBELET_PODS=2")
	first := n.Run(requesting(n.Pod("first", "await done"), "cpu", "1500m"))
	expect.Equal(t, "reason", refused(n, requesting(n.Pod("cpu", harness.Idle), "cpu", "1")).Reason, "OutOfcpu")
	expect.Equal(t, "reason", refused(n, requesting(n.Pod("memory", harness.Idle), "memory", "2Gi")).Reason, "OutOfmemory")
	n.Run(n.Pod("second", harness.Idle))
	expect.Equal(t, "reason", refused(n, n.Pod("third", harness.Idle)).Reason, "OutOfpods")

	n.Release("done")
	n.Await(first, "finish", harness.Finished)
	n.Run(requesting(n.Pod("in-the-freed-room", harness.Idle), "cpu", "1500m"))
}

func TestAdmissionChecksAffinityAndOS(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	selector := n.Pod("selector", harness.Idle)
	selector.Spec.NodeSelector = map[string]string{"disk": "ssd"}
	expect.Equal(t, "reason", refused(n, selector).Reason, "NodeAffinity")

	affinity := n.Pod("affinity", harness.Idle)
	affinity.Spec.Affinity = &v1.Affinity{NodeAffinity: &v1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: providerKey, Operator: v1.NodeSelectorOpDoesNotExist}},
		}}},
	}}
	expect.Equal(t, "reason", refused(n, affinity).Reason, "NodeAffinity")

	windows := n.Pod("windows", harness.Idle)
	windows.Spec.OS = &v1.PodOS{Name: v1.Windows}
	expect.Equal(t, "reason", refused(n, windows).Reason, "PodOSNotSupported")
}

func TestAdmissionNamesTheFieldThatCannotBeHonoured(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	volume := func(source v1.VolumeSource) func(*v1.Pod) {
		return func(pod *v1.Pod) { harness.Mount(pod, "volume", source) }
	}
	for field, change := range map[string]func(*v1.Pod){
		"command":    func(pod *v1.Pod) { harness.MainOf(pod).Command = nil },
		"privileged": func(pod *v1.Pod) { harness.MainOf(pod).SecurityContext = &v1.SecurityContext{Privileged: new(true)} },
		"runAsUser": func(pod *v1.Pod) {
			pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(n.FirstUID + 500))}
		},
		"hostPath":              volume(v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: n.Scratch("")}}),
		"persistentVolumeClaim": volume(v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}),
		"medium":                volume(v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}),
		"readOnly": func(pod *v1.Pod) {
			harness.Mount(pod, "volume", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
			harness.MainOf(pod).VolumeMounts[0].ReadOnly = true
		},
	} {
		t.Run(field, func(t *testing.T) {
			pod := anyPod(n, "note ran yes")
			change(pod)
			expect.Contains(t, "the message", refused(n.In(t), pod).Message, field)
		})
	}
	expect.Equal(t, "a refused pod ran", exists(n.Scratch("ran")), false)
}

func TestARefusedReplicaWaitsFiveMinutesBeforeItFails(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("replica", harness.Idle)
	harness.MainOf(pod).Command = nil
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: n.Name, UID: n.Object().UID, Controller: new(true)}}
	pod = n.Await(n.Create(pod), "be refused", func(pod *v1.Pod) bool { return pod.Status.Reason == "UnsupportedField" })
	expect.Equal(t, "phase", pod.Status.Phase, v1.PodPending)

	// The next agent finds that the time has passed.
	n.Stop()
	since := harness.PodCondition(pod, v1.PodReadyToStartContainers).LastTransitionTime.Add(-5 * time.Minute)
	n.Patch(pod, fmt.Sprintf(`{"status": {"conditions": [{"type": "PodReadyToStartContainers", "lastTransitionTime": %q}]}}`, since.Format(time.RFC3339)), "status")
	n.Start()
	expect.Equal(t, "reason", n.Await(pod, "fail", harness.Finished).Status.Reason, "UnsupportedField")
}
