package pods

import (
	"encoding/json"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/podsync"
)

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
	raise := func(kind v1.PodConditionType, reason, message string, generation int64) (changed bool) {
		c := v1.PodCondition{
			Type: kind, Status: v1.ConditionTrue, Reason: reason, Message: message,
			ObservedGeneration: generation, LastTransitionTime: *wholeSeconds(time.Now()),
		}
		before := podsync.Condition(s.previous(), kind)
		if before != nil {
			c.LastTransitionTime = before.LastTransitionTime
		}
		status.Conditions = append(status.Conditions, c)
		return before == nil || before.Reason != reason || before.ObservedGeneration != generation
	}

	a := &s.state.allocation
	if a.pending != nil && raise(v1.PodResizePending, a.pending.Reason, a.pending.Message, s.pod.Generation) {
		s.event(true, "Resize"+a.pending.Reason, a.pending.Message)
	}
	switch {
	case failure != "":
		a.unconfirmed = true
		raise(v1.PodResizeInProgress, v1.PodReasonError, failure, a.generation)
	case !a.inForce(status):
		a.unconfirmed = true
		raise(v1.PodResizeInProgress, "", "", a.generation)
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
