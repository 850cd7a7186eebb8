// Package admission decides whether a pod may run on a node, with the kubelet's
// reasons and messages. Every refusal is a *provider.Rejection.
package admission

import (
	"cmp"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Checker is the part of a provider that admission needs.
type Checker interface {
	Check(pod *v1.Pod) error
}

// Check refuses a pod that could never run on this operating system and
// provider. It looks at nothing that changes, so it serves before scheduling too.
func Check(pod *v1.Pod, os string, backend Checker) error {
	if label, set := pod.Labels[v1.LabelOSStable]; set && label != os {
		return &provider.Rejection{
			Reason:  "PodOSSelectorNodeLabelDoesNotMatch",
			Message: "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label",
			Local:   true,
		}
	}
	if pod.Spec.OS != nil && string(pod.Spec.OS.Name) != os {
		return &provider.Rejection{
			Reason:  "PodOSNotSupported",
			Message: "Failed to admit pod as the OS field doesn't match node OS",
			Local:   true,
		}
	}
	if err := backend.Check(pod); err != nil {
		return err
	}
	return podspec.CheckInputs(pod)
}

// OS returns the operating system that the node's pods run on.
func OS(node *v1.Node) string {
	return cmp.Or(node.Status.NodeInfo.OperatingSystem, node.Labels[v1.LabelOSStable])
}

// ReasonNodeAffinity is that of a pod refused for the node's labels.
const ReasonNodeAffinity = "NodeAffinity"

// MatchesLabels reports whether the node meets the pod's selector and required affinity.
func MatchesLabels(pod *v1.Pod, node *v1.Node) bool {
	// A term that cannot be parsed matches nothing, as in the scheduler.
	match, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node)
	return match
}

// CheckPlacement refuses a pod that the node's labels or NoExecute taints rule out. No taint rules out a static pod.
func CheckPlacement(pod *v1.Pod, node *v1.Node) error {
	if !MatchesLabels(pod, node) {
		return predicateFailed(ReasonNodeAffinity, "node(s) didn't match Pod's node affinity/selector")
	}
	if podspec.IsStatic(pod) {
		return nil
	}
	evicts := func(taint *v1.Taint) bool { return taint.Effect == v1.TaintEffectNoExecute }
	if _, found := corev1.FindMatchingUntoleratedTaint(klog.Background(), node.Spec.Taints, pod.Spec.Tolerations, evicts, true); found {
		return predicateFailed("TaintToleration", "node(s) had taints that the pod didn't tolerate")
	}
	return nil
}

func predicateFailed(name, why string) *provider.Rejection {
	return &provider.Rejection{Reason: name, Message: fmt.Sprintf("Predicate %s failed: %s", name, why)}
}

// StaysPending reports whether a refusal must leave the pod Pending: a DaemonSet
// would replace a failed pod on the same node, without end, and nothing would replace a static pod.
func StaysPending(pod *v1.Pod) bool {
	owner := metav1.GetControllerOfNoCopy(pod)
	return owner != nil && owner.Kind == "DaemonSet" || podspec.IsStatic(pod)
}

// FailsLater reports whether a refusal must leave the pod Pending for a while. The scheduler
// does not know of the refusal, and would bind each replacement here. A Job has a back-off of its own.
func FailsLater(pod *v1.Pod, rejection *provider.Rejection) bool {
	owner := metav1.GetControllerOfNoCopy(pod)
	lasting := rejection.Reason == provider.ReasonUnsupportedField || rejection.Reason == provider.ReasonSubmissionRefused
	return lasting && owner != nil && owner.Kind != "Job" && !StaysPending(pod)
}

// CheckPressure refuses a pod that would worsen a shortage on the node.
func CheckPressure(pod *v1.Pod, on *v1.Node) error {
	pressure := node.Pressure(on)
	if len(pressure) == 0 || podspec.IsCritical(pod) {
		return nil
	}
	if slices.Equal(pressure, []v1.NodeConditionType{v1.NodeMemoryPressure}) {
		taint := &v1.Taint{Key: v1.TaintNodeMemoryPressure, Effect: v1.TaintEffectNoSchedule}
		if pod.Status.QOSClass != v1.PodQOSBestEffort || corev1.TolerationsTolerateTaint(klog.Background(), pod.Spec.Tolerations, taint, true) {
			return nil
		}
	}
	return &provider.Rejection{Reason: provider.ReasonEvicted, Message: fmt.Sprintf("The node had condition: %v. ", pressure)}
}
