package node

import (
	"slices"

	v1 "k8s.io/api/core/v1"
)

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
		c.poke()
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
