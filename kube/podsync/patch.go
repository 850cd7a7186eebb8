package podsync

import (
	"cmp"
	"encoding/json"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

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

// ownFields is the agent's part of a pod's status, in the form of a strategic
// merge patch. Nothing is omitted when empty, because that is how a field is cleared.
type ownFields struct {
	ObservedGeneration         int64                `json:"observedGeneration"`
	Phase                      v1.PodPhase          `json:"phase"`
	Reason                     string               `json:"reason"`
	Message                    string               `json:"message"`
	StartTime                  *metav1.Time         `json:"startTime"`
	HostIP                     string               `json:"hostIP"`
	HostIPs                    []address            `json:"hostIPs"`
	PodIP                      string               `json:"podIP"`
	PodIPs                     []address            `json:"podIPs"`
	InitContainerStatuses      []v1.ContainerStatus `json:"initContainerStatuses"`
	ContainerStatuses          []v1.ContainerStatus `json:"containerStatuses"`
	EphemeralContainerStatuses []v1.ContainerStatus `json:"ephemeralContainerStatuses"`
	// Conditions merge by type. A null would clear other writers' too.
	Conditions []ownCondition `json:"conditions,omitempty"`
}

type ownCondition struct {
	Type               v1.PodConditionType `json:"type"`
	Status             v1.ConditionStatus  `json:"status"`
	Reason             string              `json:"reason"`
	Message            string              `json:"message"`
	ObservedGeneration int64               `json:"observedGeneration"`
	LastTransitionTime metav1.Time         `json:"lastTransitionTime"`
	Directive          string              `json:"$patch,omitempty"`
}

// address is an element of a list of IPs, or the directive that replaces the
// list, which would otherwise be merged with the old one.
type address struct {
	IP        string `json:"ip,omitempty"`
	Directive string `json:"$patch,omitempty"`
}

func addresses[IP v1.HostIP | v1.PodIP](ips []IP) []address {
	if len(ips) == 0 {
		return nil
	}
	list := make([]address, 0, len(ips)+1)
	for _, ip := range ips {
		list = append(list, address{IP: v1.PodIP(ip).IP})
	}
	return append(list, address{Directive: "replace"})
}

func ownFieldsOf(status *v1.PodStatus) *ownFields {
	own := &ownFields{
		ObservedGeneration:         status.ObservedGeneration,
		Phase:                      status.Phase,
		Reason:                     status.Reason,
		Message:                    status.Message,
		StartTime:                  status.StartTime,
		HostIP:                     status.HostIP,
		HostIPs:                    addresses(status.HostIPs),
		PodIP:                      status.PodIP,
		PodIPs:                     addresses(status.PodIPs),
		InitContainerStatuses:      status.InitContainerStatuses,
		ContainerStatuses:          status.ContainerStatuses,
		EphemeralContainerStatuses: status.EphemeralContainerStatuses,
	}
	for _, c := range status.Conditions {
		if OwnsCondition(c) {
			own.Conditions = append(own.Conditions, ownCondition{c.Type, c.Status, c.Reason, c.Message, c.ObservedGeneration, c.LastTransitionTime, ""})
		}
	}
	slices.SortFunc(own.Conditions, func(a, b ownCondition) int { return cmp.Compare(rank(a.Type), rank(b.Type)) })
	return own
}

// guardedPatch applies only to the version of the pod that it was made from, so that a
// stale cache causes a conflict and cannot undo a newer write.
type guardedPatch[Status any] struct {
	Metadata preconditions `json:"metadata"`
	Status   Status        `json:"status"`
}

type preconditions struct {
	UID             types.UID `json:"uid"`
	ResourceVersion string    `json:"resourceVersion,omitempty"`
}

func patchOf[Status any](server *v1.Pod, status Status) guardedPatch[Status] {
	return guardedPatch[Status]{preconditions{server.UID, server.ResourceVersion}, status}
}

func statusPatch(server *v1.Pod, status *v1.PodStatus) ([]byte, error) {
	own := ownFieldsOf(status)
	for _, c := range server.Status.Conditions {
		if isWithdrawn(c, status) {
			own.Conditions = append(own.Conditions, ownCondition{Type: c.Type, Directive: "delete"})
		}
	}
	return json.Marshal(patchOf(server, own))
}
