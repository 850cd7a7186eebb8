package provider

import v1 "k8s.io/api/core/v1"

// CriticalPriority is that of system-cluster-critical, the lower of the two system classes.
const CriticalPriority = 2_000_000_000

// IsCritical reports whether the node needs the pod more than it needs relief:
// such a pod is admitted under pressure, never evicted, and stopped last.
func IsCritical(pod *v1.Pod) bool {
	return pod.Spec.Priority != nil && *pod.Spec.Priority >= CriticalPriority
}
