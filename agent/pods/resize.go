package pods

import (
	"encoding/json"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/podsync"
)

// resize grants the resources that the pod's spec asks for, if the node has room.
func (w work) resize() {
	if w.allocation.matches(w.pod) {
		if w.allocation.pending != nil {
			w.allocation.pending = nil
			w.park(false)
		}
		return
	}
	// Parked first, so that a share released meanwhile is not missed.
	w.park(true)
	if w.allocation.pending = w.room.ledger.Resize(w.pod, w.c.opts.Node(w.pod.Spec.NodeName).Status.Allocatable); w.allocation.pending != nil {
		return
	}
	w.park(false)
	w.allocation = allocationOf(w.pod)
	w.allocation.unconfirmed = true
	w.c.NodeChanged(w.pod.Spec.NodeName) // the pod may have shrunk
}

// describeResize renews the resize conditions of a status that is yet to be
// published, and records the events of their changes.
func (w work) describeResize(status *v1.PodStatus, failure string) {
	status.Conditions = slices.DeleteFunc(status.Conditions, podsync.IsResize)
	raise := func(kind v1.PodConditionType, reason, message string, generation int64) (news bool) {
		c := v1.PodCondition{
			Type: kind, Status: v1.ConditionTrue, Reason: reason, Message: message,
			ObservedGeneration: generation, LastTransitionTime: *wholeSeconds(time.Now()),
		}
		before := podsync.Condition(w.previous(), kind)
		if before != nil {
			c.LastTransitionTime = before.LastTransitionTime
		}
		status.Conditions = append(status.Conditions, c)
		return before == nil || before.Reason != reason || before.ObservedGeneration != generation
	}

	a := &w.allocation
	if a.pending != nil && raise(v1.PodResizePending, a.pending.Reason, a.pending.Message, w.pod.Generation) {
		w.event(true, "Resize"+a.pending.Reason, a.pending.Message)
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
		w.event(false, "ResizeCompleted", "Pod resize completed: "+summarize(a.applyTo(w.pod)))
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
