package kube

import (
	"net/netip"

	v1 "k8s.io/api/core/v1"
)

// HostIPs are what a pod shows of its host: the node's first address of each family,
// internal ones before external.
func HostIPs(node *v1.Node) []string {
	var ips []string
	haveFamily := map[bool]bool{}
	for _, kind := range []v1.NodeAddressType{v1.NodeInternalIP, v1.NodeExternalIP} {
		for _, address := range node.Status.Addresses {
			ip, err := netip.ParseAddr(address.Address)
			if address.Type == kind && err == nil && !haveFamily[ip.Is4()] {
				haveFamily[ip.Is4()] = true
				ips = append(ips, ip.String())
			}
		}
	}
	return ips
}
