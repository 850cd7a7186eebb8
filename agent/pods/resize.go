package pods

import (
	"encoding/json"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

// allocation is the resources that the node has granted a pod. They differ from
// the spec's while a resize is pending. The zero value follows the spec.
type allocation struct {
	// containers has the init containers and then the others, in the spec's order, which never changes.
	containers []v1.ResourceRequirements
	// whole is spec.resources.
	whole *v1.ResourceRequirements
	// generation is that of the spec which was granted.
	generation int64
	// unconfirmed says that the provider has yet to show a resize in force.
	unconfirmed bool
	// pending says why the spec has not been granted.
	pending *provider.Rejection
}

func resizable() []v1.ResourceName { return []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} }

func allocationOf(pod *v1.Pod) allocation {
	a := allocation{whole: pod.Spec.Resources, generation: pod.Generation}
	for _, container := range allocated(&pod.Spec) {
		a.containers = append(a.containers, container.Resources)
	}
	return a
}

// allocated lists the containers that have resources, in the order of allocation.containers.
func allocated(spec *v1.PodSpec) []*v1.Container {
	all := make([]*v1.Container, 0, len(spec.InitContainers)+len(spec.Containers))
	for _, list := range [][]v1.Container{spec.InitContainers, spec.Containers} {
		for i := range list {
			all = append(all, &list[i])
		}
	}
	return all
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
	reported := byName(status.InitContainerStatuses, status.ContainerStatuses)
	for i, asked := range allocated(&pod.Spec) {
		if container := reported[asked.Name]; container != nil {
			a.containers[i] = granted(asked.Resources, container)
		}
	}
	return a
}

// granted returns the resources that a container was allocated. No status holds the allocated limits, so it uses those in force.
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
	maps.Copy(merged, list)
	for _, name := range resizable() {
		delete(merged, name)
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
	for i, container := range allocated(&pod.Spec) {
		if !sameSize(&a.containers[i], &container.Resources) {
			return false
		}
	}
	return sameSize(a.whole, pod.Spec.Resources)
}

// applyTo returns the pod with the allocated resources in its spec.
func (a allocation) applyTo(pod *v1.Pod) *v1.Pod {
	if a.matches(pod) {
		return pod
	}
	resized := *pod
	spec := &resized.Spec
	spec.InitContainers, spec.Containers, spec.Resources = slices.Clone(spec.InitContainers), slices.Clone(spec.Containers), a.whole
	for i, container := range allocated(spec) {
		container.Resources = a.containers[i]
	}
	return &resized
}

// inForce reports whether every running container that reports its resources has the
// allocated ones. The status is from compose, and so in the spec's order.
func (a allocation) inForce(status *v1.PodStatus) bool {
	for i, container := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		if container.State.Running != nil && container.Resources != nil && !sameSize(&a.containers[i], container.Resources) {
			return false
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

// resize grants the resources that the pod's spec asks for, if the node has room.
func (s podSync) resize() {
	if s.state.allocation.matches(s.pod) {
		if s.state.allocation.pending != nil {
			s.state.allocation.pending = nil
			s.setWaiting(false)
		}
		return
	}
	// The pod is marked first, so that it does not miss resources freed meanwhile.
	s.setWaiting(true)
	s.state.allocation.pending = s.node.ledger.Resize(s.pod, s.c.opts.Node(s.pod.Spec.NodeName).Status.Allocatable)
	if s.state.allocation.pending != nil {
		return
	}
	s.setWaiting(false)
	s.state.allocation = allocationOf(s.pod)
	s.state.allocation.unconfirmed = true
	s.c.NodeChanged(s.pod.Spec.NodeName) // the pod may have shrunk
}

// describeResize renews the resize conditions of a status that is yet to be
// published, and records the events of their changes.
func (s podSync) describeResize(status *v1.PodStatus, failure string) {
	status.Conditions = slices.DeleteFunc(status.Conditions, podsync.IsResize)
	setCondition := func(kind v1.PodConditionType, reason, message string, generation int64) (changed bool) {
		c := conditionState{met: true, reason: reason, message: message}.condition(kind, s.pod, s.previous(), time.Now())
		c.ObservedGeneration = generation
		status.Conditions = append(status.Conditions, c)
		before := podsync.Condition(s.previous(), kind)
		return before == nil || before.Reason != reason || before.ObservedGeneration != generation
	}

	a := &s.state.allocation
	if a.pending != nil && setCondition(v1.PodResizePending, a.pending.Reason, a.pending.Message, s.pod.Generation) {
		s.event(true, "Resize"+a.pending.Reason, a.pending.Message)
	}
	switch {
	case failure != "":
		a.unconfirmed = true
		setCondition(v1.PodResizeInProgress, v1.PodReasonError, failure, a.generation)
	case !a.inForce(status):
		a.unconfirmed = true
		setCondition(v1.PodResizeInProgress, "", "", a.generation)
	case a.unconfirmed:
		a.unconfirmed = false
		s.event(false, "ResizeCompleted", "Pod resize completed: "+summarize(a.applyTo(s.pod)))
	}
}

// summarize lists the containers' resources in the form of the kubelet's event.
func summarize(pod *v1.Pod) string {
	type entry struct {
		Name      string                  `json:"name"`
		Resources v1.ResourceRequirements `json:"resources"`
	}
	entries := func(containers []v1.Container) (list []entry) {
		for i := range containers {
			list = append(list, entry{containers[i].Name, containers[i].Resources})
		}
		return list
	}
	text, _ := json.Marshal(struct { // names and quantities always encode
		InitContainers []entry `json:"initContainers,omitempty"`
		Containers     []entry `json:"containers,omitempty"`
	}{entries(pod.Spec.InitContainers), entries(pod.Spec.Containers)})
	return string(text)
}
