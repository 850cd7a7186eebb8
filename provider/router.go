package provider

import (
	"context"
	"net/netip"
)

// Router is a provider that can keep this host's routes to the pods of other nodes.
type Router interface {
	// Route brings the host's routes into line with the topology. They stay
	// when the agent stops. Calls never overlap. After an error, which
	// is retried, the Routing holds what is known.
	Route(ctx context.Context, topology Topology) (Routing, error)
	// WatchRoutes calls drifted whenever the host may need another Route, until ctx
	// ends. The first call covers what happened before the watch began.
	WatchRoutes(ctx context.Context, drifted func())
}

// Topology is where the cluster's pods are.
type Topology struct {
	Self Peer
	// Peers are the other nodes that have pod CIDRs. Of two that claim one range, the first gets it.
	Peers []Peer
	// SelfIndex is where Self would stand among Peers.
	SelfIndex int
	// APIServer holds addresses that no route to pods may cover.
	APIServer []netip.Addr
}

// Peer is what routing needs to know of a node.
type Peer struct {
	Name     string
	PodCIDRs []netip.Prefix
	// Addresses are its InternalIPs.
	Addresses []netip.Addr
}

// Routing is the state of a host's routes.
type Routing struct {
	// Fault, unless empty, says why other nodes cannot reach this one's pods, and what to do.
	Fault string
	// Routed counts the peers' pod CIDRs that have their route.
	Routed int
	// Unrouted are the pod CIDRs that cannot have a route.
	Unrouted []Unrouted
	// Missing are the pod CIDRs that could have a route, but lack it.
	Missing []netip.Prefix
}

// Unrouted is a peer's pod CIDR that has no route, and the cause.
type Unrouted struct {
	Node  string
	CIDR  netip.Prefix
	Cause string
}

func (u Unrouted) String() string { return u.CIDR.String() + " of node " + u.Node + ": " + u.Cause }
