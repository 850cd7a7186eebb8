package server

import (
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/services"
)

// node is what the gateway keeps of a Node.
type node struct {
	metav1.ObjectMeta
	// member says that it has gateway.NodeLabel.
	member bool
	key    gateway.Fingerprint
	// The node says that its kubelet API is at kubeletPort of these addresses. That may be a lie.
	addresses   []netip.Addr
	kubeletPort int32
}

func trimNode(whole *v1.Node) *node {
	n := &node{
		ObjectMeta:  *kube.Identity(whole),
		member:      whole.Labels[gateway.NodeLabel] == "true",
		key:         gateway.Fingerprint(whole.Annotations[gateway.KeyAnnotation]),
		kubeletPort: whole.Status.DaemonEndpoints.KubeletEndpoint.Port,
	}
	for _, address := range whole.Status.Addresses {
		if ip, err := netip.ParseAddr(address.Address); err == nil {
			n.addresses = append(n.addresses, ip)
		}
	}
	return n
}

// nodeChanged goes by the cache, which may be newer than the change.
func (s *Server) nodeChanged(before, after *node) {
	if before != nil && after != nil && before.member == after.member && before.key == after.key {
		return
	}
	if after == nil {
		after = before
	}
	name := after.Name
	s.links.cutIf(name, func(l *link) bool { return s.authorize(name, l.key) != nil })
	if !s.isMember(name) {
		s.links.forget(name)
		s.kubelets.release(name)
	}
	s.nodesChanged.notify()
	s.services.NodeChanged(name)
}

func (s *Server) isMember(name string) bool {
	n, found := s.nodes.Get("", name)
	return found && n.member
}

func (s *Server) members() (names []string) {
	for _, n := range s.nodes.List() {
		if n.member {
			names = append(names, n.Name)
		}
	}
	return names
}

// advertisedPorts lists the Nodes that name each port of the gateway's address as their kubelet API's.
func (s *Server) advertisedPorts() map[int32][]string {
	address, advertised := s.publisher.address(), map[int32][]string{}
	for _, n := range s.nodes.List() {
		if slices.Contains(n.addresses, address) {
			advertised[n.kubeletPort] = append(advertised[n.kubeletPort], n.Name)
		}
	}
	return advertised
}

// isAdvertised reports whether the API server would dial this port for some Node.
func (s *Server) isAdvertised(port int32) bool {
	address := s.publisher.address()
	return slices.ContainsFunc(s.nodes.List(), func(n *node) bool { return n.kubeletPort == port && slices.Contains(n.addresses, address) })
}

// State implements services.Nodes.
func (s *Server) State(name string) services.NodeState {
	state := s.links.state(name)
	state.Member = s.isMember(name)
	return state
}
