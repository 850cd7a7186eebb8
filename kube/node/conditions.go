package node

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// conditions returns those that the agent reports. Network add-ons set NetworkUnavailable
// too, so it is among them only if the agent keeps routes, during an outage, and to end one.
func (d description) conditions(wasUnreachable bool) []v1.NodeCondition {
	info := d.info
	all := []v1.NodeCondition{
		condition(v1.NodeMemoryPressure, info.MemoryPressure, "KubeletHasSufficientMemory", "kubelet has sufficient memory available"),
		condition(v1.NodeDiskPressure, info.DiskPressure, "KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
		condition(v1.NodePIDPressure, info.PIDPressure, "KubeletHasSufficientPID", "kubelet has sufficient PID available"),
		condition(v1.NodeReady, info.NotReady, "KubeletReady", "kubelet is posting ready status"),
	}
	if d.network != nil {
		all = append(all, d.network.condition())
	} else if info.Unreachable != nil || wasUnreachable {
		all = append(all, condition(v1.NodeNetworkUnavailable, info.Unreachable, "BackendReachable", "the provider reaches its backend"))
	}
	return all
}

func condition(kind v1.NodeConditionType, problem *provider.Problem, goodReason, goodMessage string) v1.NodeCondition {
	good, bad := v1.ConditionFalse, v1.ConditionTrue
	if kind == v1.NodeReady {
		good, bad = bad, good
	}
	if problem != nil {
		return v1.NodeCondition{Type: kind, Status: bad, Reason: problem.Reason, Message: problem.Message}
	}
	return v1.NodeCondition{Type: kind, Status: good, Reason: goodReason, Message: goodMessage}
}

// Pressure returns the pressure conditions that hold for the node.
func Pressure(node *v1.Node) []v1.NodeConditionType {
	var raised []v1.NodeConditionType
	for _, kind := range []v1.NodeConditionType{v1.NodeMemoryPressure, v1.NodeDiskPressure, v1.NodePIDPressure} {
		if c := findCondition(node, kind); c != nil && c.Status == v1.ConditionTrue {
			raised = append(raised, kind)
		}
	}
	return raised
}

func findCondition(node *v1.Node, kind v1.NodeConditionType) *v1.NodeCondition {
	if node == nil {
		return nil
	}
	for i := range node.Status.Conditions {
		if node.Status.Conditions[i].Type == kind {
			return &node.Status.Conditions[i]
		}
	}
	return nil
}

// setCondition keeps the condition's times unless its status changes.
func setCondition(node *v1.Node, want v1.NodeCondition, now time.Time) {
	want.LastHeartbeatTime, want.LastTransitionTime = metav1.NewTime(now), metav1.NewTime(now)
	have := findCondition(node, want.Type)
	if have == nil {
		node.Status.Conditions = append(node.Status.Conditions, want)
		return
	}
	if have.Status == want.Status {
		want.LastHeartbeatTime, want.LastTransitionTime = have.LastHeartbeatTime, have.LastTransitionTime
	}
	*have = want
}

// stampHeartbeat dates the agent's conditions on a Node that compose returned.
func (d description) stampHeartbeat(node *v1.Node, now time.Time) {
	for _, own := range d.conditions(false) {
		findCondition(node, own.Type).LastHeartbeatTime = metav1.NewTime(now)
	}
}

// recordTransitions emits the kubelet's events for what a write changed.
func (c *Controller) recordTransitions(before, after *v1.Node) {
	for _, event := range []struct {
		kind            v1.NodeConditionType
		ifTrue, ifFalse string
	}{
		{v1.NodeMemoryPressure, "NodeHasInsufficientMemory", "NodeHasSufficientMemory"},
		{v1.NodeDiskPressure, "NodeHasDiskPressure", "NodeHasNoDiskPressure"},
		{v1.NodePIDPressure, "NodeHasInsufficientPID", "NodeHasSufficientPID"},
		{v1.NodeReady, "NodeReady", "NodeNotReady"},
	} {
		was, is := findCondition(before, event.kind), findCondition(after, event.kind)
		if is == nil || was != nil && was.Status == is.Status {
			continue
		}
		reason := event.ifFalse
		if is.Status == v1.ConditionTrue {
			reason = event.ifTrue
		}
		c.opts.Event(v1.EventTypeNormal, reason, fmt.Sprintf("Node %s status is now: %s", after.Name, reason))
		if was != nil || reason == "NodeNotReady" {
			c.opts.Log.Info("node condition changed", "condition", is.Type, "status", is.Status, "reason", is.Reason, "message", is.Message)
		}
	}
	if boot := after.Status.NodeInfo.BootID; before != nil && before.Status.NodeInfo.BootID != "" && boot != before.Status.NodeInfo.BootID {
		c.opts.Event(v1.EventTypeWarning, "Rebooted", fmt.Sprintf("Node %s has been rebooted, boot id: %s", after.Name, boot))
	}
}

func (c *Controller) recordCordon(before, after *v1.Node) {
	if was := before != nil && before.Spec.Unschedulable; was == after.Spec.Unschedulable {
		return
	}
	reason := "NodeSchedulable"
	if after.Spec.Unschedulable {
		reason = "NodeNotSchedulable"
	}
	c.opts.Event(v1.EventTypeNormal, reason, fmt.Sprintf("Node %s status is now: %s", after.Name, reason))
}

// The reasons that a cloud's route controller gives.
const reasonRouted, reasonUnrouted = "RouteCreated", "NoRouteCreated"

// PodNetwork is what an agent that keeps routes says in NetworkUnavailable.
type PodNetwork struct {
	Routable bool
	Message  string
}

// SetPodNetwork makes the agent the one that reports NetworkUnavailable.
func (c *Controller) SetPodNetwork(network PodNetwork) {
	if d, _ := c.snapshot(); d.network == nil || *d.network != network {
		c.update(func() { c.description.network = &network })
		c.wake.Notify()
	}
}

func (n PodNetwork) condition() v1.NodeCondition {
	if n.Routable {
		return v1.NodeCondition{Type: v1.NodeNetworkUnavailable, Status: v1.ConditionFalse, Reason: reasonRouted, Message: n.Message}
	}
	return v1.NodeCondition{Type: v1.NodeNetworkUnavailable, Status: v1.ConditionTrue, Reason: reasonUnrouted, Message: n.Message}
}

// withdrawPodNetwork leaves a condition that a network add-on has written since.
func withdrawPodNetwork(node *v1.Node) {
	node.Status.Conditions = slices.DeleteFunc(node.Status.Conditions, func(c v1.NodeCondition) bool {
		return c.Type == v1.NodeNetworkUnavailable && (c.Reason == reasonRouted || c.Reason == reasonUnrouted)
	})
}

// UsesPodCIDRs is false for a virtual Node that is given ranges like any other, but has its pods elsewhere.
func UsesPodCIDRs(node *v1.Node) bool {
	if name, ours := node.Labels[ProviderLabel]; ours {
		return name == hostProvider
	}
	return node.Labels[TypeLabel] != VirtualType
}
