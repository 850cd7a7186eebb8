package services

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway/policy"
)

// facts is all that a Service's slices depend on.
type facts struct {
	service *service
	// unrouted and policies are those of the Service's namespace.
	unrouted  []*pod
	policies  policy.Set
	nodeState func(node string) NodeState
	gateway   Pod
	withdrawn bool
}

// endpoint is a pod as one slice shows it.
type endpoint struct {
	pod *pod
	// address and node are the gateway's. node is empty if no client may take the endpoint for a local one.
	address        netip.Addr
	node           string
	ready, serving bool
	// undecided leaves the slice as the last gateway did, since the node may be about to link, or away.
	undecided bool
}

// plan decides which endpoints a Service has, and what its owner should be told.
func plan(f facts) (endpoints []endpoint, warnings []warning) {
	s := f.service
	var addresses []netip.Addr
	for _, clusterIP := range s.clusterIPs {
		if ip, found := sameFamily(f.gateway.IPs, clusterIP); found {
			addresses = append(addresses, ip)
		}
	}
	// The gateway's node lets externalTrafficPolicy: Local work. With internalTrafficPolicy: Local,
	// it would send that node's clients to a pod that is far away.
	node := f.gateway.Node
	if s.nodeLocal {
		node = ""
	}

	selectsOffloaded := false
	for _, p := range f.unrouted {
		if !s.selects(p) {
			continue
		}
		state := f.nodeState(p.node)
		if !state.Member {
			continue
		}
		selectsOffloaded = true
		switch isolating := f.policies.Isolating(policy.Ingress, p.labels); {
		case len(addresses) == 0 || len(s.tcpPorts) == 0:
		case len(isolating) > 0:
			warnings = append(warnings, warnPod(p, reasonIsolated,
				"The Service %s does not lead to this pod: the NetworkPolicy %s isolates it for ingress, and the gateway cannot tell its clients apart.",
				s.name, strings.Join(isolating, ", ")))
		case !state.DialsPods:
			warnings = append(warnings, warnService(s, reasonCannotDial,
				"The Service does not lead to its pods on the node %s, whose provider cannot connect to pods.", p.node))
		default:
			reachable := state.Linked && !f.withdrawn
			ready := reachable && (s.publishNotReady || p.ready && !p.terminating)
			for _, address := range addresses {
				endpoints = append(endpoints, endpoint{
					pod: p, address: address, node: node, ready: ready, serving: reachable && p.ready, undecided: state.Awaited && !f.withdrawn,
				})
			}
		}
	}
	// Some proxies, such as Traefik, keep one endpoint for each address, and have none left if that one
	// terminates. kube-proxy loses nothing, as it turns to such endpoints only when none is ready.
	if slices.ContainsFunc(endpoints, func(e endpoint) bool { return e.ready && !e.pod.terminating }) {
		for i, e := range endpoints {
			endpoints[i].serving = e.serving && !e.pod.terminating
		}
	}
	if selectsOffloaded {
		warnings = append(warnings, inboundLimits(s, f.gateway.IPs)...)
	}
	return endpoints, warnings
}

// inboundLimits tells what a Service asks for and its offloaded pods cannot have.
func inboundLimits(s *service, gatewayIPs []netip.Addr) []warning {
	warnings := uncarried(s, "The Service does not lead to its offloaded pods")
	if len(s.clusterIPs) == 0 {
		return warnings
	}
	for _, clusterIP := range s.clusterIPs {
		if _, found := sameFamily(gatewayIPs, clusterIP); !found {
			warnings = append(warnings, warnService(s, reasonIPFamily,
				"The Service does not lead to its offloaded pods over %s: the gateway's pod has no such address.", kube.FamilyOf(clusterIP)))
		}
	}
	if s.nodeLocal {
		warnings = append(warnings, warnService(s, reasonTrafficPolicy,
			"With internalTrafficPolicy: Local, no client in the cluster reaches the Service's offloaded pods, which are local to no node."))
	}
	// A hint for the gateway's zone would keep the clients of all other zones from the offloaded pods.
	if s.prefersNearby {
		warnings = append(warnings, warnService(s, reasonTopology,
			"Offloaded pods have no topology hints. While one is ready, kube-proxy spreads the Service's traffic over all of its pods."))
	}
	return warnings
}
