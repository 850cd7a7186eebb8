package provider

import (
	"slices"

	v1 "k8s.io/api/core/v1"
)

// ReasonEvicted is the Status.Reason of a pod that the provider ends to relieve
// the node, or for going past its storage limits.
const ReasonEvicted = "Evicted"

// RemoteAddressCondition is the pod condition whose message lists Status.UnroutedIPs.
const RemoteAddressCondition v1.PodConditionType = "virtual-kubelet.io/RemoteAddress"

// Status is a provider's part of a pod's status. The caller owns the slices.
type Status struct {
	// Phase is Succeeded or Failed only once nothing of the pod runs any more.
	Phase v1.PodPhase
	// Reason and Message explain the phase, when the containers' states do not.
	Reason, Message string
	// Disrupted says that the pod was ended for the sake of its node, as under pressure or
	// at shutdown, and through no fault of its own. It then gets DisruptionTarget.
	Disrupted bool

	// SandboxReady is true while the pod has its network and its volumes.
	SandboxReady bool
	PodIPs       []string
	// UnroutedIPs replace PodIPs for a pod in a network that the cluster does not route to,
	// where they may be another pod's. The agent shows them in a condition only.
	UnroutedIPs []string
	// OffHost says that the pod runs on another machine, so hostNetwork does not give it the Node's addresses.
	OffHost bool

	// The lists follow the order of the spec. For a container that is left out,
	// the agent keeps what the API server has, and ends it if the pod is Finished.
	InitContainers      []v1.ContainerStatus
	Containers          []v1.ContainerStatus
	EphemeralContainers []v1.ContainerStatus

	// ResizeError says why the resources in the pod's spec, which are those that the
	// agent has allocated, could not be applied yet.
	ResizeError string

	// Settling says that work in flight is about to outdate this status, so the
	// agent may debounce it and save a write.
	Settling bool
}

// Clone returns a copy that shares no memory with s, so that the caller of Sync may modify it.
func (s Status) Clone() Status {
	s.PodIPs, s.UnroutedIPs = slices.Clone(s.PodIPs), slices.Clone(s.UnroutedIPs)
	for _, list := range []*[]v1.ContainerStatus{&s.InitContainers, &s.Containers, &s.EphemeralContainers} {
		*list = slices.Clone(*list)
		for i := range *list {
			(*list)[i] = *(*list)[i].DeepCopy()
		}
	}
	return s
}

// Finished reports whether the pod has ended for good.
func (s Status) Finished() bool { return IsTerminal(s.Phase) }

// IsTerminal reports whether a pod can never leave the phase.
func IsTerminal(phase v1.PodPhase) bool {
	return phase == v1.PodSucceeded || phase == v1.PodFailed
}

// UnknownExit is the kubelet's state for a container whose exit was not observed.
func UnknownExit() *v1.ContainerStateTerminated {
	return &v1.ContainerStateTerminated{
		ExitCode: 137,
		Reason:   "ContainerStatusUnknown",
		Message:  "The container could not be located when the pod was terminated",
	}
}
