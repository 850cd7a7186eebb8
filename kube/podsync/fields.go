package podsync

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/vkubelet/vkubelet/provider"
)

// OwnsCondition reports whether the agent writes the condition. It leaves all others alone.
func OwnsCondition(c v1.PodCondition) bool {
	if c.Type == v1.DisruptionTarget { // the control plane sets it too, for other reasons
		return c.Reason == v1.PodReasonTerminationByKubelet
	}
	return rank(c.Type) >= 0
}

// IsResize reports whether the condition is about a resize.
func IsResize(c v1.PodCondition) bool {
	return c.Type == v1.PodResizePending || c.Type == v1.PodResizeInProgress
}

// isWithdrawn reports whether the server's condition must be removed. Most conditions turn
// False when they no longer hold, but a few are removed once our status lacks them.
func isWithdrawn(c v1.PodCondition, ours *v1.PodStatus) bool {
	return (IsResize(c) || c.Type == provider.RemoteAddressCondition) && Condition(ours, c.Type) == nil
}

// rank orders the agent's conditions as the kubelet lists them.
func rank(kind v1.PodConditionType) int {
	return slices.Index([]v1.PodConditionType{
		v1.DisruptionTarget, v1.PodResizePending, v1.PodResizeInProgress,
		v1.PodReadyToStartContainers, v1.PodInitialized, v1.PodReady, v1.ContainersReady, v1.PodScheduled,
		provider.RemoteAddressCondition,
	}, kind)
}

// Condition returns the status's condition of a type, or nil.
func Condition(status *v1.PodStatus, kind v1.PodConditionType) *v1.PodCondition {
	for i := range status.Conditions {
		if status.Conditions[i].Type == kind {
			return &status.Conditions[i]
		}
	}
	return nil
}

// WithStatus returns a shallow copy of the pod, as it will be once ours is written.
func WithStatus(pod *v1.Pod, ours *v1.PodStatus) *v1.Pod {
	fresh := *pod
	fresh.Status = *merge(&pod.Status, ours)
	return &fresh
}

// merge lays the agent's fields over the server's status. It never moves the phase back,
// changes the start time or lowers a restart count, whoever wrote them.
func merge(server, ours *v1.PodStatus) *v1.PodStatus {
	merged := *server
	if provider.IsTerminal(server.Phase) && !provider.IsTerminal(ours.Phase) {
		return &merged
	}
	if !provider.IsTerminal(server.Phase) {
		merged.Phase, merged.Reason, merged.Message = LaterPhase(server.Phase, ours.Phase), ours.Reason, ours.Message
	}
	if merged.StartTime == nil {
		merged.StartTime = ours.StartTime
	}
	merged.ObservedGeneration = ours.ObservedGeneration
	merged.HostIP, merged.HostIPs = ours.HostIP, ours.HostIPs
	merged.PodIP, merged.PodIPs = ours.PodIP, ours.PodIPs
	merged.InitContainerStatuses = keepRestarts(server.InitContainerStatuses, ours.InitContainerStatuses)
	merged.ContainerStatuses = keepRestarts(server.ContainerStatuses, ours.ContainerStatuses)
	merged.EphemeralContainerStatuses = ours.EphemeralContainerStatuses

	merged.Conditions = slices.DeleteFunc(slices.Clone(server.Conditions), func(c v1.PodCondition) bool {
		return isWithdrawn(c, ours)
	})
	for _, condition := range ours.Conditions {
		if !OwnsCondition(condition) {
			continue
		}
		if existing := Condition(&merged, condition.Type); existing != nil {
			*existing = condition
		} else {
			merged.Conditions = append(merged.Conditions, condition)
		}
	}
	return &merged
}

// LaterPhase returns next, unless that would move a pod back from current.
func LaterPhase(current, next v1.PodPhase) v1.PodPhase {
	if provider.IsTerminal(current) || next == "" || (current == v1.PodRunning && next == v1.PodPending) {
		return current
	}
	return next
}

func keepRestarts(server, ours []v1.ContainerStatus) []v1.ContainerStatus {
	var raised []v1.ContainerStatus
	for i := range min(len(server), len(ours)) {
		if server[i].Name == ours[i].Name && server[i].RestartCount > ours[i].RestartCount {
			if raised == nil {
				raised = slices.Clone(ours)
			}
			raised[i].RestartCount = server[i].RestartCount
		}
	}
	if raised == nil {
		return ours
	}
	return raised
}

// essentials is the server's status with only the phase and conditions of merged.
func essentials(server, merged *v1.PodStatus) *v1.PodStatus {
	status := *server
	status.Phase, status.Reason, status.Message = merged.Phase, merged.Reason, merged.Message
	status.StartTime, status.Conditions = merged.StartTime, merged.Conditions
	return &status
}

func sameOwnFields(a, b *v1.PodStatus) bool {
	return a.Phase == b.Phase && equality.Semantic.DeepEqual(ownFieldsOf(a), ownFieldsOf(b))
}
