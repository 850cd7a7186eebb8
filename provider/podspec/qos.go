package podspec

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/resource"
)

// QOSClass goes by the spec, since a pod's status may be empty. It copies nothing, as
// each of the pod's containers asks.
func QOSClass(pod *v1.Pod) v1.PodQOSClass {
	hasResources, guaranteed := false, true
	include := func(part v1.ResourceRequirements) {
		for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} {
			request, limit := part.Requests[name], part.Limits[name]
			hasResources = hasResources || request.Sign() > 0 || limit.Sign() > 0
			guaranteed = guaranteed && limit.Sign() > 0 && request.Equal(limit)
		}
	}
	if resource.IsPodLevelResourcesSet(pod) {
		include(*pod.Spec.Resources)
	} else {
		for _, list := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
			for i := range list {
				include(list[i].Resources)
			}
		}
	}
	switch {
	case !hasResources:
		return v1.PodQOSBestEffort
	case guaranteed:
		return v1.PodQOSGuaranteed
	default:
		return v1.PodQOSBurstable
	}
}
