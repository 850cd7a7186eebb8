package balancer

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/kube"
)

// nodeAddress is an address at which a Service could be published.
type nodeAddress struct {
	node *gatedNode
	ip   netip.Addr
}

// hostStatuses decides the status of the Services that no node mirrors, which come oldest first.
func (v view) hostStatuses(services []*v1.Service) map[types.NamespacedName]serviceStatus {
	statuses := map[types.NamespacedName]serviceStatus{}
	reserved := v.reservedPorts(services)
	var requests []*portRequest
	for _, service := range services {
		candidates, refusal := v.nodeAddresses(service)
		if refusal != nil {
			statuses[keyOf(service)] = *refusal
			continue
		}
		r := &portRequest{service: service, ips: sets.New[string]()}
		for _, address := range candidates {
			if why := reserved.conflict(service, address.ip); why != "" {
				r.leftOut = cmp.Or(r.leftOut, why)
				continue
			}
			r.nodeAddresses = append(r.nodeAddresses, address)
			r.ips.Insert(address.ip.String())
		}
		if len(r.nodeAddresses) == 0 {
			statuses[keyOf(service)] = serviceStatus{reason: portInUse, message: r.leftOut}
			continue
		}
		requests = append(requests, r)
	}
	refused := resolveConflicts(requests)
	for _, r := range requests {
		status := serviceStatus{reason: portInUse, message: refused[r]}
		if refused[r] == "" {
			status = v.grantedStatus(r)
			// Agents that store no digest read the held ports from this text, so it must not change.
			status.message += "; it holds " + describePorts(r.service)
			status.held = requestedPorts(r.service)
		}
		statuses[keyOf(r.service)] = status
	}
	return statuses
}

// nodeAddresses includes nodes that are not Ready, so that a port does not change hands with their health.
func (v view) nodeAddresses(service *v1.Service) ([]nodeAddress, *serviceStatus) {
	hosts, remotes := v.serving(service.Namespace)
	if len(hosts) == 0 && slices.ContainsFunc(remotes, func(n *gatedNode) bool { return n.ready }) {
		return nil, &serviceStatus{reason: noEndpoints, message: "waiting for the Service to have a pod on a Ready node with the LoadBalancer gate"}
	}
	// The link may be left over from an earlier mode, so it takes no Service's ports away.
	// It may also appear late, as after a boot, so a refusal is permanent.
	last := reason(conditionOf(service).Reason)
	holdsPorts := grantedPorts(service) != 0 || slices.Contains([]reason{published, addressLeftOut}, last)
	if last == ipvsMode || v.ipvs && !holdsPorts {
		return nil, &serviceStatus{reason: ipvsMode, message: "kube-proxy is in IPVS mode, in which publishing a node's address cuts the other nodes off from it; " +
			"change the mode, delete the link " + IPVSLink + " on each node, and create the Service again"}
	}
	var addresses []nodeAddress
	for _, host := range hosts {
		for _, address := range host.addresses {
			if !host.excluded && slices.Contains(service.Spec.IPFamilies, kube.FamilyOf(address)) {
				addresses = append(addresses, nodeAddress{host, address})
			}
		}
	}
	if len(addresses) == 0 {
		return nil, &serviceStatus{reason: noNodes, message: fmt.Sprintf(
			"no node that serves this namespace with the LoadBalancer gate has an address to give in the families %v", service.Spec.IPFamilies)}
	}
	if asked := service.Spec.LoadBalancerIP; asked != "" {
		wanted, _ := netip.ParseAddr(asked) // an invalid address matches no node
		if addresses = slices.DeleteFunc(addresses, func(a nodeAddress) bool { return a.ip != wanted }); len(addresses) == 0 {
			return nil, &serviceStatus{reason: unknownAddress, message: fmt.Sprintf("spec.loadBalancerIP %.60q is not the address of a node that can serve this Service", asked)}
		}
	}
	return addresses, nil
}

// grantedStatus publishes a Service whose ports are granted.
func (v view) grantedStatus(r *portRequest) serviceStatus {
	addresses := slices.DeleteFunc(slices.Clone(r.nodeAddresses), func(a nodeAddress) bool { return !a.node.ready })
	if len(addresses) == 0 {
		return serviceStatus{reason: noNodes, message: "no node that can serve this Service is Ready"}
	}
	if r.service.Spec.ExternalTrafficPolicy == v1.ServiceExternalTrafficPolicyLocal {
		if addresses = v.withEndpoints(r.service, addresses); len(addresses) == 0 {
			return serviceStatus{reason: noEndpoints, message: "externalTrafficPolicy is Local, and no node that can serve this Service has a ready pod of it"}
		}
	}

	var ports []v1.PortStatus
	for _, p := range r.service.Spec.Ports {
		ports = append(ports, v1.PortStatus{Port: p.Port, Protocol: p.Protocol})
	}
	status := serviceStatus{reason: published, message: "published at the addresses of the nodes that serve it"}
	if r.leftOut != "" {
		status = serviceStatus{reason: addressLeftOut, message: r.leftOut}
	}
	shown := sets.New[netip.Addr]()
	for _, a := range addresses {
		if !shown.Has(a.ip) {
			shown.Insert(a.ip)
			// kube-proxy takes no traffic for an address with ipMode Proxy.
			status.ingress = append(status.ingress, v1.LoadBalancerIngress{IP: a.ip.String(), IPMode: new(v1.LoadBalancerIPModeVIP), Ports: ports})
		}
	}
	return status
}

// withEndpoints keeps the addresses with a ready endpoint. If there are none it keeps those
// whose endpoints drain, as kube-proxy goes on using these.
func (v view) withEndpoints(service *v1.Service, addresses []nodeAddress) []nodeAddress {
	type place struct {
		node   string
		family v1.IPFamily
	}
	ready, draining := sets.New[place](), sets.New[place]()
	for _, slice := range v.slices[keyOf(service)] {
		for _, e := range slice.endpoints {
			if e.ready {
				ready.Insert(place{e.node, slice.family})
			} else if e.draining {
				draining.Insert(place{e.node, slice.family})
			}
		}
	}
	among := func(places sets.Set[place]) []nodeAddress {
		return slices.DeleteFunc(slices.Clone(addresses), func(a nodeAddress) bool { return !places.Has(place{a.node.Name, kube.FamilyOf(a.ip)}) })
	}
	if kept := among(ready); len(kept) > 0 {
		return kept
	}
	return among(draining)
}

// IPVSLink is where kube-proxy, in IPVS mode, puts every published address that is not the host's
// own. With ipMode Proxy it would not, but then it would carry no traffic either.
const IPVSLink = "kube-ipvs0"

// HostUsesIPVS reports whether this host has that link.
func HostUsesIPVS() bool {
	_, err := net.InterfaceByName(IPVSLink)
	return err == nil
}
