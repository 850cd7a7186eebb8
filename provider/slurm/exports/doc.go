// Package exports lets the pod of a job reach the cluster's exported Services, by their own
// addresses and names.
//
// The job listens at each cluster IP, and passes the connections to the agent. In the pod's network
// namespace a listener would take its port from the containers, so the listeners have a second one:
//
//	the pod's namespace               the Services' namespace
//	eth0   192.0.0.100, default route
//	svc0   a route to each address ── pod0   the cluster IPs, and the name server's address
//
// That has no other link and no name, and only the job's own descriptors lead to it. Both belong
// to the pod's user namespace, in which containers have no capability.
package exports

// The reasons of a pod's events.
const (
	// ReasonUnreachable says that the pod reaches no Service.
	ReasonUnreachable = "ServicesUnreachable"
	// reasonSkipped says that it does not reach one of them.
	reasonSkipped = "ServiceUnreachable"
	// ReasonLimit says that a connection to or from one was reset.
	ReasonLimit = "TooManyConnections"
)
