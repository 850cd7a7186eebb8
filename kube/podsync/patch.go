package podsync

import (
	"cmp"
	"encoding/json"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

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
