package provider

import (
	"context"
	"net/netip"
)

// Router is a provider that can keep this host's routes to the pods of other nodes.
type Router interface {
	// Route makes the host's routes those that the topology calls for, and leaves
	// them there when the agent stops. Calls never overlap. After an error, which
	// is retried, the Routing tells what is known.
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
	// SelfIndex counts the first Peers, which come before Self in that order.
	SelfIndex int
	// APIServer holds addresses that no route to pods may cover.
	APIServer []netip.Addr
}

// Peer is a node, as far as routes go.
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
	// Unrouted are those that cannot have it.
	Unrouted []Unrouted
	// Missing are those that could, and do not.
	Missing []netip.Prefix
}

// Unrouted is a peer's pod CIDR that has no route, and the cause.
type Unrouted struct {
	Node  string
	CIDR  netip.Prefix
	Cause string
}

func (u Unrouted) String() string { return u.CIDR.String() + " of node " + u.Node + ": " + u.Cause }
