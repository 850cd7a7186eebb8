package routes

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
)

const lookupTimeout = 2 * time.Second

// LocalNode is what the agent knows of its own node without asking the API server.
type LocalNode struct {
	NodeName string
	// Addresses are those that its Node has, or will have once it is registered.
	Addresses []netip.Addr
	APIServer []netip.Addr
}

// ServerAddresses returns none for a name that only a proxy can resolve.
func ServerAddresses(ctx context.Context, host string) []netip.Addr {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i, address := range addresses {
		addresses[i] = address.Unmap()
	}
	return addresses
}

// Topology puts older nodes first, so that a newcomer takes no range from another.
func (p LocalNode) Topology(nodes []*v1.Node) provider.Topology {
	topology := provider.Topology{Self: provider.Peer{Name: p.NodeName, Addresses: p.Addresses}, APIServer: p.APIServer}
	byAge := slices.SortedFunc(slices.Values(nodes), func(a, b *v1.Node) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	for _, object := range byAge {
		switch peer := peerOf(object); {
		case peer.Name == p.NodeName:
			topology.Self.PodCIDRs, topology.SelfIndex = peer.PodCIDRs, len(topology.Peers)
		case len(peer.PodCIDRs) > 0:
			topology.Peers = append(topology.Peers, peer)
		}
	}
	return topology
}

func peerOf(object *v1.Node) provider.Peer {
	peer := provider.Peer{Name: object.Name}
	if !node.UsesPodCIDRs(object) {
		return peer
	}
	for _, text := range object.Spec.PodCIDRs {
		if cidr, err := netip.ParsePrefix(text); err == nil {
			peer.PodCIDRs = append(peer.PodCIDRs, cidr.Masked())
		}
	}
	for _, address := range kube.HostAddresses(object) {
		if ip, err := netip.ParseAddr(address.Address); err == nil && address.Type == v1.NodeInternalIP {
			peer.Addresses = append(peer.Addresses, ip.Unmap().WithZone(""))
		}
	}
	return peer
}

// trimNode keeps only what bears on routes, so that two copies of a Node differ only if that does.
func trimNode(full *v1.Node) *v1.Node {
	trimmed := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: full.Name, ResourceVersion: full.ResourceVersion}}
	if node.UsesPodCIDRs(full) && len(full.Spec.PodCIDRs) > 0 {
		trimmed.CreationTimestamp, trimmed.Spec.PodCIDRs = full.CreationTimestamp, full.Spec.PodCIDRs
		for _, address := range kube.HostAddresses(full) {
			if address.Type == v1.NodeInternalIP {
				trimmed.Status.Addresses = append(trimmed.Status.Addresses, address)
			}
		}
	}
	return trimmed
}

func sameRoutes(a, b *v1.Node) bool {
	return a.CreationTimestamp.Equal(&b.CreationTimestamp) &&
		slices.Equal(a.Spec.PodCIDRs, b.Spec.PodCIDRs) && slices.Equal(a.Status.Addresses, b.Status.Addresses)
}
