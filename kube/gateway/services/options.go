// Package services joins the cluster's Services and the offloaded pods. It keeps an EndpointSlice
// for each such pod that a Service selects, and decides which exported Services such a pod may reach.
package services

import (
	"context"
	"io"
	"log/slog"
	"net/netip"

	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
	networkingclient "k8s.io/client-go/kubernetes/typed/networking/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

// ManagedBy is the value of the label endpointslice.kubernetes.io/managed-by on every slice of the gateway's.
const ManagedBy = "gateway.virtual-kubelet.io"

// Client has the API groups that a Controller uses.
type Client interface {
	kube.CoreClient
	DiscoveryV1() discoveryclient.DiscoveryV1Interface
	NetworkingV1() networkingclient.NetworkingV1Interface
}

// NodeState is what the gateway knows of a node.
type NodeState struct {
	// Member says that the Node has gateway.NodeLabel.
	Member bool
	// Linked stays true for a moment after the link is lost.
	Linked bool
	// Awaited is true for a moment after the gateway's start, until the node links.
	Awaited bool
	// DialsPods is true until the node's Hello says otherwise.
	DialsPods bool
}

// Nodes is the way to the nodes. A Controller may hold a lock of its own while it calls these.
type Nodes interface {
	// State must be quick. Controller.NodeChanged follows each change.
	State(node string) NodeState
	// Listen binds the port on the pod's IPs, and carries each connection to the node.
	// Closing the result stops accepting, and aborts the connections.
	Listen(port int32, node string, request gateway.Request) (io.Closer, error)
}

// Ports is the range of the gateway's ports that lead to pods: a *ports.Pool.
type Ports interface {
	Claim(port int32) bool
	Take(ctx context.Context) (int32, error)
	Release(port int32)
}

// Pod is the gateway's own.
type Pod struct {
	Namespace, Name, Node string
	IPs                   []netip.Addr
}

// Options is what New needs.
type Options struct {
	Client Client
	Nodes  Nodes
	Ports  Ports
	Pod    Pod
	// ConfirmLead comes before each write, which its error prevents.
	ConfirmLead func(context.Context) error
	// Events should come from kube.Events.GatewayRecorder.
	Events *kube.Recorder
	Log    *slog.Logger
}
