package gateway

import "k8s.io/apimachinery/pkg/types"

// Hello is an agent's first message after the TLS handshake. The answer is a Welcome
// or a refusal. After a Welcome, the connection carries a tunnel.Session.
type Hello struct {
	Node string `json:"node"`
	// KubeletAPI asks for a port at which the API server reaches the node.
	KubeletAPI bool `json:"kubeletAPI,omitempty"`
	// DialsPods says that the node's provider can connect to its pods' ports.
	DialsPods bool `json:"dialsPods,omitempty"`
	// Probe only asks how the Node's link stands. It needs no known key, and no session follows.
	Probe bool `json:"probe,omitempty"`
}

// Welcome answers a Hello.
type Welcome struct {
	// KubeletPort is the node's at Record.Address, or zero if it has none.
	KubeletPort int32 `json:"kubeletPort,omitempty"`
	// Linked answers a Probe.
	Linked bool `json:"linked,omitempty"`
}

// Target is the kind of thing that a stream leads to.
type Target string

const (
	// KubeletAPI is the node's own. The gateway opens such streams, and cannot read them.
	KubeletAPI Target = "kubelet"
	// PodPort is Request.Port of Request.Pod. The gateway opens them.
	PodPort Target = "pod"
	// ServicePort is Request.Port of an exported Service, for Request.Pod. The agent opens them.
	ServicePort Target = "service"
)

// Request opens a stream. An unknown Target is refused, and the link goes on.
type Request struct {
	Target    Target    `json:"target"`
	Pod       types.UID `json:"pod,omitempty"`
	Namespace string    `json:"namespace,omitempty"`
	Service   string    `json:"service,omitempty"`
	Port      int32     `json:"port,omitempty"`
}
