package provider

import (
	"context"
	"io"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Exports is the way from a provider's pods to the cluster's exported Services, through the gateway.
// The provider must see to it that only the pod which it names can use a connection.
type Exports interface {
	// For returns the Services that the pods of a namespace may reach, in order of namespace and name.
	// Each has only its names, its UID, its cluster IPs and its TCP ports, and must not be modified. For
	// never blocks, and answers while the gateway is away. A Sync of each such pod follows a change.
	For(namespace string) []*v1.Service

	// Dial connects a pod to a port of one of those. ctx bounds the dialling only. The agent
	// records a refusal as an event of the pod. The connection has a CloseWrite method.
	Dial(ctx context.Context, pod types.UID, service types.NamespacedName, port int32) (io.ReadWriteCloser, error)
}

// ServiceDialer is a provider that has a better way than [Dialer] for the traffic that Services
// send to its pods through the gateway.
type ServiceDialer interface {
	// DialPod connects to a TCP port at the pod's own address, where a Service would. As with
	// Dial, the connection lasts no longer than ctx.
	DialPod(ctx context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error)
}
