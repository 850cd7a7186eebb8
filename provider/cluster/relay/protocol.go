// Package relay is the program that stands in the remote cluster for the exported home Services,
// and the agent's link to it.
//
// The relay has no credentials, and connects to nothing but name servers and the pods that the
// agent names. The agent decides who may pass.
package relay

import (
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Version changes with anything that an agent and a relay of different releases would misread.
const Version = 1

// The relay's ports. Those for Services end below the ephemeral range, which its own connections use.
const (
	DNSPort = 1053
	// LinkPort is on loopback, where only a port-forward reaches it.
	LinkPort  = 1054
	FirstPort = 10000
	LastPort  = 32767
)

// The most connections to home Services, for each pod and in all. As many again may wait to be told from a stranger's.
const (
	MaxPodConnections = 512
	MaxConnections    = 2048
)

// AddressWait is how long a connection waits for a starting pod to turn out to have its source address.
// A kubelet reports none until it has pulled the images of all the pod's containers, while the first already runs.
const AddressWait = 2 * time.Minute

// greeting is the agent's first message. The relay answers with its own, or refuses.
type greeting struct {
	Version int `json:"version"`
}

// order is the request of a stream that the agent opens.
type order struct {
	// Table says that one follows, as JSON. It may be too large for a message.
	Table bool `json:"table,omitempty"`
	// Dial is the address of a pod to connect the stream to.
	Dial netip.AddrPort `json:"dial,omitzero"`
}

// Caller is the request of a stream that the relay opens, for a connection to one of its ports.
type Caller struct {
	Source    netip.Addr `json:"source"`
	RelayPort int32      `json:"relayPort"`
}

// Table is all that the relay knows.
type Table struct {
	Exports []Export `json:"exports"`
	// Pods are the addresses of the node's pods. All others have allowances of their own.
	Pods []netip.Addr `json:"pods"`
}

// Export is a home Service, at its mirror's address.
type Export struct {
	Service types.NamespacedName `json:"service"`
	Address string               `json:"address"`
	Ports   []Port               `json:"ports"`
}

// Port is a port of a home Service, and the relay's port for it.
type Port struct {
	Name      string `json:"name,omitempty"`
	Port      int32  `json:"port"`
	RelayPort int32  `json:"relayPort"`
}
