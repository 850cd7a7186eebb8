// Package gateway holds what the gateway and the agents agree on. Package server is the
// gateway, and package link an agent's end.
//
// The API server vouches for both. Each makes a key at its start, and publishes the key's
// fingerprint where nobody else may write: an agent on its Node, and the gateway on its Service.
// So any kind of credentials will do, and none crosses the link.
//
// The two are upgraded apart, so the names in this package never change.
package gateway

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"

	v1 "k8s.io/api/core/v1"
)

const (
	// DefaultNamespace holds nothing but the gateway, since nodes may port-forward to any pod in it.
	DefaultNamespace = "vkubelet-gateway"
	// Name is that of the gateway's Service and of its Lease.
	Name = "vkubelet-gateway"

	// RecordAnnotation is on that Service, and holds a Record.
	RecordAnnotation = "virtual-kubelet.io/gateway"

	// NodeLabel is "true" on a Node that links to the gateway, and keeps the gateway off it.
	NodeLabel = "virtual-kubelet.io/gateway"
	// KeyAnnotation on such a Node is the Fingerprint of its agent's key.
	KeyAnnotation = "virtual-kubelet.io/gateway-key"
	// AddressAnnotation is on a Node that advertises a port of the gateway, and says which of its addresses is the gateway's.
	AddressAnnotation = "virtual-kubelet.io/gateway-address"
	// DirectAnnotation on such a Node is the address and port that it would advertise otherwise.
	DirectAnnotation = "virtual-kubelet.io/direct-endpoint"
)

// Record says which gateway serves now. A new Key means a new process, which has no links yet.
type Record struct {
	// Pod, on Node, takes links at LinkPort.
	Pod      string      `json:"pod"`
	Node     string      `json:"node"`
	LinkPort int32       `json:"linkPort"`
	Key      Fingerprint `json:"key"`
	// Address is where the API server finds the Nodes' kubelet APIs.
	Address netip.Addr `json:"address"`
}

// ErrNoRecord says that the gateway is installed, and has never run.
var ErrNoRecord = errors.New("the gateway has not started yet")

// RecordOf reads the gateway's Service.
func RecordOf(service *v1.Service) (Record, error) {
	text, found := service.Annotations[RecordAnnotation]
	if !found {
		return Record{}, ErrNoRecord
	}
	var record Record
	err := json.Unmarshal([]byte(text), &record)
	if err == nil && (record.Key == "" || !record.Address.IsValid()) {
		err = errors.New("it lacks the key or the address")
	}
	if err != nil {
		return Record{}, fmt.Errorf("the annotation %s of the Service %s/%s is damaged: %w", RecordAnnotation, service.Namespace, service.Name, err)
	}
	return record, nil
}

// String is the annotation's value.
func (r Record) String() string {
	text, _ := json.Marshal(r) // every field always encodes
	return string(text)
}

// EndpointOf returns the gateway's address and port that a Node advertises, or the zero value for its direct path.
func EndpointOf(node *v1.Node) netip.AddrPort {
	address, err := netip.ParseAddr(node.Annotations[AddressAnnotation])
	port := node.Status.DaemonEndpoints.KubeletEndpoint.Port
	if err != nil || port < 1 || port > math.MaxUint16 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(address, uint16(port))
}
