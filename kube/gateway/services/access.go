package services

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/policy"
)

// export is all that access to a Service depends on, but for the caller.
type export struct {
	service *service
	// pods returns those that it selects. It is called only if there are policies.
	pods            func() []*pod
	policies        func(namespace string) policy.Set
	namespaceLabels func(namespace string) labels.Labels
	nodeState       func(node string) NodeState
	gateway         Pod
	gatewayLabels   labels.Labels
}

// errNotOpen is the same for a Service that does not exist, so that a pod learns nothing of others' Services.
var errNotOpen = errors.New("no such Service is exported to the pod's namespace; see the label " + gateway.ExportLabel)

// decide returns the address at which a pod may reach a port of the Service, or why it may not.
func (e export) decide(caller *pod, number int32) (netip.AddrPort, error) {
	s := e.service
	if !s.scope.Admits(s.namespace, caller.namespace) {
		return netip.AddrPort{}, errNotOpen
	}
	clusterIP, source, routed := e.route()
	i := slices.IndexFunc(s.tcpPorts, func(port v1.ServicePort) bool { return port.Port == number })
	var err error
	switch {
	case len(s.clusterIPs) == 0:
		err = errors.New("the Service has no cluster IP")
	case !routed:
		err = fmt.Errorf("the gateway has no %s address", kube.FamilyOf(s.clusterIPs[0]))
	case i < 0:
		err = fmt.Errorf("the Service has no TCP port %d", number)
	case len(e.refusingGateway(s.tcpPorts[i], source)) > 0:
		err = errors.New("a NetworkPolicy isolates the Service's pods and does not admit the gateway; see the Service's events")
	default:
		err = e.checkEgress(caller, s.tcpPorts[i], source)
	}
	if err != nil {
		return netip.AddrPort{}, err
	}
	return netip.AddrPortFrom(clusterIP, uint16(number)), nil
}

// route chooses the first of the Service's addresses whose family the gateway has.
func (e export) route() (clusterIP, source netip.Addr, found bool) {
	for _, clusterIP := range e.service.clusterIPs {
		if source, found := sameFamily(e.gateway.IPs, clusterIP); found {
			return clusterIP, source, true
		}
	}
	return netip.Addr{}, netip.Addr{}, false
}

// connections returns one for each pod at which a connection to the Service's port may arrive. That
// includes a pod that is not ready: it keeps its connections, and kube-proxy may learn first that it is.
func (e export) connections(from policy.Peer, port v1.ServicePort, source netip.Addr) (all []policy.Connection) {
	namespace := e.service.namespace
	policies, namespaceLabels := e.policies(namespace), e.namespaceLabels(namespace)
	for _, p := range e.pods() {
		ip, reachable := sameFamily(p.ips, source)
		if p.unrouted {
			ip, reachable = source, e.nodeState(p.node).Member && len(policies.Isolating(policy.Ingress, p.labels)) == 0
		}
		if target := p.targetPort(port); reachable && target != 0 {
			to := policy.Peer{Namespace: namespace, Labels: p.labels, NamespaceLabels: namespaceLabels, IP: ip, Ports: p.ports}
			all = append(all, policy.Connection{From: from, To: to, Port: target})
		}
	}
	return all
}

// refusingGateway names the policies that isolate those of the Service's pods which do not admit the gateway.
func (e export) refusingGateway(port v1.ServicePort, source netip.Addr) (names []string) {
	policies := e.policies(e.service.namespace)
	if len(policies) == 0 {
		return nil
	}
	from := policy.Peer{Namespace: e.gateway.Namespace, Labels: e.gatewayLabels, NamespaceLabels: e.namespaceLabels(e.gateway.Namespace), IP: source}
	for _, c := range e.connections(from, port, source) {
		if !policies.Allows(policy.Ingress, c) {
			names = append(names, policies.Isolating(policy.Ingress, c.To.Labels)...)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (e export) checkEgress(caller *pod, port v1.ServicePort, source netip.Addr) error {
	policies := e.policies(caller.namespace)
	isolating := policies.Isolating(policy.Egress, caller.labels)
	if len(isolating) == 0 {
		return nil
	}
	from := policy.Peer{Namespace: caller.namespace, Labels: caller.labels}
	connections, needed := e.connections(from, port, source), "all of the Service's pods on their target port"
	if len(e.service.selector) == 0 {
		anywhere := netip.IPv6Unspecified()
		if source.Is4() {
			anywhere = netip.IPv4Unspecified()
		}
		connections = []policy.Connection{{From: from, To: policy.Peer{IP: anywhere}, Port: port.TargetPort.IntVal}}
		needed = "every address on the target port, as a Service with no selector needs"
	}
	if slices.ContainsFunc(connections, func(c policy.Connection) bool { return !policies.Allows(policy.Egress, c) }) {
		return fmt.Errorf("the NetworkPolicy %s isolates the pod for egress, and does not allow %s", strings.Join(isolating, ", "), needed)
	}
	return nil
}

// warnings tells what stands between offloaded pods and the Service.
func (e export) warnings() []warning {
	const consequence = "Offloaded pods cannot reach the Service"
	s := e.service
	if s.scopeErr != nil {
		return []warning{warnService(s, reasonExportLabel, "%s: %v.", consequence, s.scopeErr)}
	}
	if s.scope == gateway.NotExported {
		return nil
	}
	warnings := uncarried(s, consequence)
	if len(s.clusterIPs) == 0 {
		return warnings
	}
	_, source, routed := e.route()
	if !routed {
		return append(warnings, warnService(s, reasonIPFamily, "%s: the gateway's pod has no %s address.", consequence, kube.FamilyOf(s.clusterIPs[0])))
	}
	for _, port := range s.tcpPorts {
		if names := e.refusingGateway(port, source); len(names) > 0 {
			warnings = append(warnings, warnService(s, reasonNotAdmitted,
				"%s on port %d: the NetworkPolicy %s isolates its pods, and no rule admits the gateway, in the namespace %s, on the target port %s.",
				consequence, port.Port, strings.Join(names, ", "), e.gateway.Namespace, port.TargetPort.String()))
		}
	}
	if s.nodeLocal {
		warnings = append(warnings, warnService(s, reasonTrafficPolicy,
			"With internalTrafficPolicy: Local, offloaded pods reach only those of the Service's pods that are on the gateway's node."))
	}
	if s.sessionAffinity {
		warnings = append(warnings, warnService(s, reasonSessionAffinity,
			"With sessionAffinity: ClientIP, all offloaded pods count as one client, since their connections come from the gateway."))
	}
	return warnings
}
