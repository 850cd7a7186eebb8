package policy

import (
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"
)

// rule allows each of its peers on each of its ports. An empty list stands for all.
type rule struct {
	peers []peerMatcher
	ports []networkingv1.NetworkPolicyPort
}

type peerMatcher func(Peer) bool

func nobody(Peer) bool { return false }

func compileRule(namespace string, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) rule {
	r := rule{ports: ports}
	for _, peer := range peers {
		switch {
		case peer.IPBlock != nil:
			r.peers = append(r.peers, compileBlock(peer.IPBlock))
		case peer.PodSelector != nil || peer.NamespaceSelector != nil:
			r.peers = append(r.peers, compileSelectors(namespace, peer))
		default:
			r.peers = append(r.peers, nobody) // a kind of peer that is newer than this code
		}
	}
	return r
}

func compileBlock(block *networkingv1.IPBlock) peerMatcher {
	var prefixes []netip.Prefix
	for _, text := range append([]string{block.CIDR}, block.Except...) {
		prefix, err := netip.ParsePrefix(text)
		if err != nil {
			return nobody
		}
		prefixes = append(prefixes, prefix)
	}
	cidr, except := prefixes[0], prefixes[1:]
	return func(p Peer) bool {
		if p.IP.IsUnspecified() && (cidr.Bits() > 0 || len(except) > 0) {
			return false
		}
		return cidr.Contains(p.IP) && !slices.ContainsFunc(except, func(hole netip.Prefix) bool { return hole.Contains(p.IP) })
	}
}

func compileSelectors(namespace string, peer networkingv1.NetworkPolicyPeer) peerMatcher {
	pods, podErr := metav1.LabelSelectorAsSelector(peer.PodSelector)
	namespaces, namespaceErr := metav1.LabelSelectorAsSelector(peer.NamespaceSelector)
	if podErr != nil || namespaceErr != nil {
		return nobody
	}
	return func(p Peer) bool {
		switch {
		case p.Namespace == "", peer.PodSelector != nil && !pods.Matches(p.Labels):
			return false
		case peer.NamespaceSelector == nil:
			return p.Namespace == namespace
		}
		return namespaces.Matches(p.NamespaceLabels)
	}
}

func (r rule) hasPeer(p Peer) bool {
	return len(r.peers) == 0 || slices.ContainsFunc(r.peers, func(matches peerMatcher) bool { return matches(p) })
}

// hasPort looks a name up in the destination, in either direction.
func (r rule) hasPort(destination Peer, port int32) bool {
	return len(r.ports) == 0 || slices.ContainsFunc(r.ports, func(p networkingv1.NetworkPolicyPort) bool {
		switch {
		case ptr.Deref(p.Protocol, v1.ProtocolTCP) != v1.ProtocolTCP:
			return false
		case p.Port == nil:
			return true
		case p.Port.Type == intstr.String:
			return slices.Contains(destination.Ports, NamedPort{p.Port.StrVal, port})
		}
		return p.Port.IntVal <= port && port <= ptr.Deref(p.EndPort, p.Port.IntVal)
	})
}
