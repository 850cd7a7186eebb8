package balancer

import (
	"fmt"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// seat is a node's address at which a Service could be published.
type seat struct {
	node    *member
	address netip.Addr
}

// host decides the status of the Services that no node mirrors, which come oldest first.
func (v view) host(services []*v1.Service) map[types.NamespacedName]outcome {
	outcomes := map[types.NamespacedName]outcome{}
	taken := v.takenPorts(services)
	var bids []*bid
	for _, service := range services {
		seats, refusal := v.seats(service)
		if refusal != nil {
			outcomes[keyOf(service)] = *refusal
			continue
		}
		b := &bid{service: service, addresses: sets.New[string]()}
		for _, s := range seats {
			switch obstacle := taken.obstacle(service, s.address); {
			case obstacle == "":
				b.seats = append(b.seats, s)
				b.addresses.Insert(s.address.String())
			case b.obstacle == "":
				b.obstacle = obstacle
			}
		}
		if len(b.seats) == 0 {
			outcomes[keyOf(service)] = outcome{reason: portInUse, message: b.obstacle}
			continue
		}
		bids = append(bids, b)
	}
	lost := settle(bids)
	for _, b := range bids {
		if why, beaten := lost[b]; beaten {
			outcomes[keyOf(b.service)] = outcome{reason: portInUse, message: why}
		} else {
			o := v.award(b)
			o.message += b.title()
			outcomes[keyOf(b.service)] = o
		}
	}
	return outcomes
}

// seats takes in nodes that are not Ready, so that who has a port does not change with their health.
func (v view) seats(service *v1.Service) ([]seat, *outcome) {
	hosts, remotes := v.serving(service.Namespace)
	if len(hosts) == 0 && slices.ContainsFunc(remotes, func(m *member) bool { return m.ready }) {
		return nil, &outcome{reason: noEndpoints, message: "waiting for the Service to have a pod on a Ready node with the LoadBalancer gate"}
	}
	// A link may be left over, so it takes no Service's ports away. One that is missing may be
	// yet to come, as after a boot, so a refusal lasts.
	if reason(conditionOf(service).Reason) == ipvsMode || v.ipvs && !hasTitle(service) {
		return nil, &outcome{reason: ipvsMode, message: "kube-proxy is in IPVS mode, in which publishing a node's address cuts the other nodes off from it; " +
			"change the mode, delete the link " + ipvsLink + " on each node, and create the Service again"}
	}
	var seats []seat
	for _, host := range hosts {
		for _, address := range host.addresses {
			if !host.excluded && slices.Contains(service.Spec.IPFamilies, familyOf(address)) {
				seats = append(seats, seat{host, address})
			}
		}
	}
	if len(seats) == 0 {
		return nil, &outcome{reason: noNodes, message: fmt.Sprintf(
			"no node that serves this namespace with the LoadBalancer gate has an address to give in the families %v", service.Spec.IPFamilies)}
	}
	if asked := service.Spec.LoadBalancerIP; asked != "" {
		wanted, _ := netip.ParseAddr(asked) // what is no address matches none
		if seats = slices.DeleteFunc(seats, func(s seat) bool { return s.address != wanted }); len(seats) == 0 {
			return nil, &outcome{reason: unknownAddress, message: fmt.Sprintf("spec.loadBalancerIP %.60q is not the address of a node that can serve this Service", asked)}
		}
	}
	return seats, nil
}

// award publishes a Service whose ports are its own.
func (v view) award(b *bid) outcome {
	seats := slices.DeleteFunc(slices.Clone(b.seats), func(s seat) bool { return !s.node.ready })
	if len(seats) == 0 {
		return outcome{reason: noNodes, message: "no node that can serve this Service is Ready"}
	}
	if b.service.Spec.ExternalTrafficPolicy == v1.ServiceExternalTrafficPolicyLocal {
		if seats = v.withEndpoints(b.service, seats); len(seats) == 0 {
			return outcome{reason: noEndpoints, message: "externalTrafficPolicy is Local, and no node that can serve this Service has a ready pod of it"}
		}
	}

	var ports []v1.PortStatus
	for _, p := range b.service.Spec.Ports {
		ports = append(ports, v1.PortStatus{Port: p.Port, Protocol: p.Protocol})
	}
	o := outcome{reason: published, message: "published at the addresses of the nodes that serve it"}
	if b.obstacle != "" {
		o.reason, o.message = addressLeftOut, b.obstacle
	}
	shown := sets.New[netip.Addr]()
	for _, s := range seats {
		if !shown.Has(s.address) {
			shown.Insert(s.address)
			// kube-proxy takes no traffic for an address in the other mode.
			o.ingress = append(o.ingress, v1.LoadBalancerIngress{IP: s.address.String(), IPMode: new(v1.LoadBalancerIPModeVIP), Ports: ports})
		}
	}
	return o
}

// withEndpoints keeps the seats with a ready endpoint. If there are none it keeps those
// whose endpoints drain, as kube-proxy goes on using these.
func (v view) withEndpoints(service *v1.Service, seats []seat) []seat {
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
	among := func(places sets.Set[place]) []seat {
		return slices.DeleteFunc(slices.Clone(seats), func(s seat) bool { return !places.Has(place{s.node.Name, familyOf(s.address)}) })
	}
	if kept := among(ready); len(kept) > 0 {
		return kept
	}
	return among(draining)
}
