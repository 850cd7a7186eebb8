package pods

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

// allocation is the resources that the node has granted a pod. They differ from
// the spec's while a resize is pending. The zero value follows the spec.
type allocation struct {
	// containers shares its lists with a pod. A map would weigh ten times as much.
	containers []grant
	// whole is spec.resources.
	whole *v1.ResourceRequirements
	// generation is that of the spec which was granted.
	generation int64
	// unconfirmed says that the provider has yet to show a resize in force.
	unconfirmed bool
	// pending says why the spec has not been granted.
	pending *provider.Rejection
}

type grant struct {
	container string
	v1.ResourceRequirements
}

// of returns nothing for a container that the pod does not have.
func (a allocation) of(container string) v1.ResourceRequirements {
	for _, g := range a.containers {
		if g.container == container {
			return g.ResourceRequirements
		}
	}
	return v1.ResourceRequirements{}
}

func resizable() []v1.ResourceName { return []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} }

func allocationOf(pod *v1.Pod) allocation {
	a := allocation{whole: pod.Spec.Resources, generation: pod.Generation}
	for _, list := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range list {
			a.containers = append(a.containers, grant{list[i].Name, list[i].Resources})
		}
	}
	return a
}

// recoverAllocation works out from the pod's status what an earlier agent granted.
func recoverAllocation(pod *v1.Pod) allocation {
	a, status := allocationOf(pod), &pod.Status
	if applying := podsync.Condition(status, v1.PodResizeInProgress); applying != nil {
		a.generation, a.unconfirmed = applying.ObservedGeneration, true
	}
	if pod.Generation > 0 && status.ObservedGeneration == pod.Generation && podsync.Condition(status, v1.PodResizePending) == nil {
		return a
	}
	reported := slices.Concat(status.InitContainerStatuses, status.ContainerStatuses)
	for i, asked := range a.containers {
		if container := named(reported, asked.container); container != nil {
			a.containers[i].ResourceRequirements = granted(asked.ResourceRequirements, container)
		}
	}
	return a
}

// granted takes the limits in force for the allocated ones, which no status holds.
func granted(asked v1.ResourceRequirements, status *v1.ContainerStatus) v1.ResourceRequirements {
	found := asked
	if status.Resources != nil {
		found.Requests = withResizable(asked.Requests, status.Resources.Requests)
		found.Limits = withResizable(asked.Limits, status.Resources.Limits)
	}
	if status.AllocatedResources != nil {
		found.Requests = withResizable(asked.Requests, status.AllocatedResources)
	}
	found.Limits = found.Limits.DeepCopy()
	for name, limit := range found.Limits {
		if request := found.Requests[name]; request.Cmp(limit) > 0 {
			found.Limits[name] = request
		}
	}
	return found
}

// withResizable returns list with the CPU and memory of from.
func withResizable(list, from v1.ResourceList) v1.ResourceList {
	merged := v1.ResourceList{}
	for name, quantity := range list {
		if !slices.Contains(resizable(), name) {
			merged[name] = quantity
		}
	}
	for _, name := range resizable() {
		if quantity, set := from[name]; set {
			merged[name] = quantity
		}
	}
	return merged
}

// matches reports whether the pod asks for just what it has been granted.
func (a allocation) matches(pod *v1.Pod) bool {
	if a.containers == nil {
		return true
	}
	for _, list := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range list {
			if has := a.of(list[i].Name); !sameSize(&has, &list[i].Resources) {
				return false
			}
		}
	}
	return sameSize(a.whole, pod.Spec.Resources)
}

// applyTo returns the pod with the allocated resources in its spec.
func (a allocation) applyTo(pod *v1.Pod) *v1.Pod {
	if a.matches(pod) {
		return pod
	}
	allocated := *pod
	spec := &allocated.Spec
	spec.InitContainers, spec.Containers, spec.Resources = slices.Clone(spec.InitContainers), slices.Clone(spec.Containers), a.whole
	for _, list := range [][]v1.Container{spec.InitContainers, spec.Containers} {
		for i := range list {
			list[i].Resources = a.of(list[i].Name)
		}
	}
	return &allocated
}

// inForce reports whether every running container that tells its resources has the allocated ones.
func (a allocation) inForce(status *v1.PodStatus) bool {
	for _, list := range [][]v1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses} {
		for i := range list {
			if has := a.of(list[i].Name); list[i].State.Running != nil && list[i].Resources != nil && !sameSize(&has, list[i].Resources) {
				return false
			}
		}
	}
	return true
}

func sameSize(a, b *v1.ResourceRequirements) bool {
	if a == nil || b == nil {
		return a == b
	}
	same := resource.Quantity.Equal
	return !slices.ContainsFunc(resizable(), func(name v1.ResourceName) bool {
		return !same(a.Requests[name], b.Requests[name]) || !same(a.Limits[name], b.Limits[name])
	})
}
