package node

import (
	"maps"
	"net/netip"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/gateway"
)

// Advertise says where the gateway takes the kubelet API's connections. The zero value stands for the direct path.
func (c *Controller) Advertise(at netip.AddrPort) {
	c.update(func() { c.description.gatewayEndpoint, c.description.KeepGatewayEndpoint = at, false })
	c.wake.Notify()
}

// setAddresses says how the API server reaches the node. It returns the annotations that go with that, and the provider's.
func (d description) setAddresses(node *v1.Node) map[string]string {
	annotations := map[string]string{}
	maps.Copy(annotations, d.info.Annotations)
	if d.GatewayKey != "" {
		annotations[gateway.KeyAnnotation] = string(d.GatewayKey)
	}
	via := d.gatewayEndpoint
	if d.KeepGatewayEndpoint {
		via = gateway.EndpointOf(node)
	}

	status := &node.Status
	status.Addresses, status.DaemonEndpoints.KubeletEndpoint.Port = nil, d.port
	add := func(ip netip.Addr) {
		status.Addresses = append(status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: ip.String()})
	}
	if via.IsValid() {
		add(via.Addr())
		status.DaemonEndpoints.KubeletEndpoint.Port = int32(via.Port())
		annotations[gateway.AddressAnnotation] = via.Addr().String()
		annotations[gateway.DirectAnnotation] = netip.AddrPortFrom(d.IP, uint16(d.port)).String()
	}
	for _, ip := range []netip.Addr{d.IP, d.SecondIP} {
		// The API server refuses an address that is there twice.
		if ip.IsValid() && ip != via.Addr() {
			add(ip)
		}
	}
	// By default the API server prefers a host name to any IP, and so would pass the gateway by.
	if !via.IsValid() {
		status.Addresses = append(status.Addresses, v1.NodeAddress{Type: v1.NodeHostName, Address: d.Name})
	}
	return annotations
}
