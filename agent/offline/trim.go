package offline

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/inputs"
)

// The functions here leave out what changes often and decides nothing offline, since each
// change is a write. Their results share memory with their arguments.

func trimPod(pod *v1.Pod) *v1.Pod {
	trimmed := &v1.Pod{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec, Status: v1.PodStatus{
		StartTime: pod.Status.StartTime,
		HostIP:    pod.Status.HostIP,
		HostIPs:   pod.Status.HostIPs,
		QOSClass:  pod.Status.QOSClass,
	}}
	trimmed.ResourceVersion = ""
	trimmed.ManagedFields = nil
	for _, gate := range pod.Spec.ReadinessGates {
		i := slices.IndexFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == gate.ConditionType })
		if i >= 0 {
			trimmed.Status.Conditions = append(trimmed.Status.Conditions, v1.PodCondition{Type: gate.ConditionType, Status: pod.Status.Conditions[i].Status})
		}
	}
	return trimmed
}

func trimNode(node *v1.Node) *v1.Node {
	trimmed := &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: node.Name, UID: node.UID, Labels: node.Labels},
		Spec:       v1.NodeSpec{PodCIDR: node.Spec.PodCIDR, PodCIDRs: node.Spec.PodCIDRs},
		Status:     v1.NodeStatus{Addresses: kube.HostAddresses(node), Capacity: node.Status.Capacity, Allocatable: node.Status.Allocatable},
	}
	for _, taint := range node.Spec.Taints {
		if !followsReadiness(taint) {
			taint.TimeAdded = nil
			trimmed.Spec.Taints = append(trimmed.Spec.Taints, taint)
		}
	}
	return trimmed
}

// followsReadiness is true of the taints that come and go with each outage. While the
// node is away it has the unreachable ones, which replace the not-ready ones.
func followsReadiness(taint v1.Taint) bool {
	return taint.Key == v1.TaintNodeNotReady || taint.Key == v1.TaintNodeUnreachable
}

func trimService(service *v1.Service) *v1.Service {
	return &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: service.Namespace, Name: service.Name}, Spec: service.Spec}
}

func trimBinding(binding inputs.Binding) *bindingRecord {
	claim, volume := binding.Claim, binding.Volume
	return &bindingRecord{
		Claim: &v1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID, OwnerReferences: claim.OwnerReferences},
			Spec:       v1.PersistentVolumeClaimSpec{VolumeName: claim.Spec.VolumeName},
			Status:     v1.PersistentVolumeClaimStatus{Phase: claim.Status.Phase},
		},
		Volume: &v1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: volume.Name, UID: volume.UID, Annotations: volume.Annotations},
			Spec:       volume.Spec,
		},
	}
}
