package balancer

import (
	"cmp"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// bid is a Service's wish for all its ports at all its seats. It is met whole or not
// at all, as kube-proxy takes every port of a Service at each of its addresses.
type bid struct {
	service *v1.Service
	seats   []seat
	// obstacle says why a seat is missing, if one is.
	obstacle string
}

func (b *bid) addresses() sets.Set[string] {
	all := sets.New[string]()
	for _, s := range b.seats {
		all.Insert(s.address.String())
	}
	return all
}

// holds reports whether b's status shows the port at an address that other wants.
func (b *bid) holds(p port, other *bid) bool {
	wanted := other.addresses()
	return slices.ContainsFunc(b.service.Status.LoadBalancer.Ingress, func(at v1.LoadBalancerIngress) bool {
		return wanted.Has(at.IP) && slices.ContainsFunc(at.Ports, func(shown v1.PortStatus) bool { return port{shown.Port, shown.Protocol} == p })
	})
}

func (b *bid) overlaps(other *bid) bool {
	return b.addresses().Intersection(other.addresses()).Len() > 0
}

// standing orders the bids for a port that no status shows. A Service that has won
// keeps its ports while it has no address, as when it is scaled to zero.
func (b *bid) standing() int {
	switch last := reason(conditionOf(b.service).Reason); {
	case len(b.service.Status.LoadBalancer.Ingress) > 0:
		return 1
	case last == noNodes || last == noEndpoints:
		return 0
	}
	return 2
}

// settle returns the bids that lose, each with the reason. A port stays with the Service
// that has it, and else goes to the oldest, which is the order of the argument.
func settle(bids []*bid) map[*bid]string {
	bidders := map[port][]*bid{}
	for _, b := range bids {
		for _, p := range b.service.Spec.Ports {
			bidders[portOf(p)] = append(bidders[portOf(p)], b)
		}
	}
	won, lost := sets.New[*bid](), map[*bid]string{}
	beaten := func(b *bid) string {
		for _, wanted := range b.service.Spec.Ports {
			p := portOf(wanted)
			for _, rival := range bidders[p] {
				if rival == b {
					continue
				}
				// Two statuses can show one port after a race, or a restore from a backup.
				held := rival.holds(p, b) && (!b.holds(p, rival) || byAge(rival.service, b.service) < 0)
				if held || won.Has(rival) && b.overlaps(rival) {
					return fmt.Sprintf("port %s is in use by Service %s", p, keyOf(rival.service))
				}
			}
		}
		return ""
	}
	for _, b := range slices.SortedStableFunc(slices.Values(bids), func(a, b *bid) int { return cmp.Compare(a.standing(), b.standing()) }) {
		if why := beaten(b); why != "" {
			lost[b] = why
		} else {
			won.Insert(b)
		}
	}
	return lost
}
