package kube

import (
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/gateway"
)

// HostAddresses returns a Node's addresses without the gateway's. They must not be modified.
func HostAddresses(node *v1.Node) []v1.NodeAddress {
	address, found := node.Annotations[gateway.AddressAnnotation]
	direct, _ := netip.ParseAddrPort(node.Annotations[gateway.DirectAnnotation])
	if !found || address == direct.Addr().String() { // the gateway may share the host's address
		return node.Status.Addresses
	}
	return slices.DeleteFunc(slices.Clone(node.Status.Addresses), func(a v1.NodeAddress) bool { return a.Address == address })
}

// HostKubeletPort is the port that a Node's kubelet API has on its host.
func HostKubeletPort(node *v1.Node) int32 {
	if direct, err := netip.ParseAddrPort(node.Annotations[gateway.DirectAnnotation]); err == nil {
		return int32(direct.Port())
	}
	return node.Status.DaemonEndpoints.KubeletEndpoint.Port
}

// HostIPs are what a pod shows of its host: the node's first address of each family,
// internal ones before external.
func HostIPs(node *v1.Node) []string {
	var ips []string
	haveFamily := map[bool]bool{}
	addresses := HostAddresses(node)
	for _, kind := range []v1.NodeAddressType{v1.NodeInternalIP, v1.NodeExternalIP} {
		for _, address := range addresses {
			ip, err := netip.ParseAddr(address.Address)
			if address.Type == kind && err == nil && !haveFamily[ip.Is4()] {
				haveFamily[ip.Is4()] = true
				ips = append(ips, ip.String())
			}
		}
	}
	return ips
}
