package provider

import v1 "k8s.io/api/core/v1"

// OfflineRunner is a [Capabilities.HostLocal] provider that keeps a record of each pod on the
// host, and can run pods on [Inputs] that are only last known. The agent brings pods back
// with no API server only on such a provider. Every supervisor.Supervisor is one.
type OfflineRunner interface {
	// KnownPods returns the pods that it has a record of, whether or not they have had a Sync.
	// It is prompt, changes nothing, and may overlap with any other call.
	KnownPods() []KnownPod
	// Reconnected says that the API server answers again after an outage, so that
	// whatever failed meanwhile should be tried at once. It never blocks.
	Reconnected()
}

// KnownPods returns the provider's records of its pods, or none unless it is an [OfflineRunner].
func KnownPods(p Provider) []KnownPod {
	if runner, ok := p.(OfflineRunner); ok {
		return runner.KnownPods()
	}
	return nil
}

// KnownPod is a provider's own record of a pod.
type KnownPod struct {
	// Pod must not be modified. Before the pod's first Sync, it may have no more than its
	// namespace, name, UID, spec and start time, and the mark of a static pod.
	Pod    *v1.Pod
	Status Status
	// Terminating says that Stop has been called, by this agent or an earlier one.
	Terminating bool
}
