package balancer

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// bid is a Service's wish for all its ports at all its seats. It is met whole or not
// at all, as kube-proxy takes every port of a Service at each of its addresses.
type bid struct {
	service *v1.Service
	seats   []seat
	// addresses are those of the seats.
	addresses sets.Set[string]
	// obstacle says why a seat is missing, if one is.
	obstacle string
}

// holds reports whether b's status shows the port at an address that other wants.
func (b *bid) holds(p port, other *bid) bool {
	return slices.ContainsFunc(b.service.Status.LoadBalancer.Ingress, func(at v1.LoadBalancerIngress) bool {
		return other.addresses.Has(at.IP) && slices.ContainsFunc(at.Ports, func(shown v1.PortStatus) bool { return port{shown.Port, shown.Protocol} == p })
	})
}

func (b *bid) overlaps(other *bid) bool {
	return b.addresses.Intersection(other.addresses).Len() > 0
}

// titleLead begins the end of a winner's message, which is the only record of its
// ports while it has no address, as when it is scaled to zero.
const titleLead = "; it holds "

func (b *bid) title() string {
	var ports []string
	for _, p := range b.service.Spec.Ports {
		ports = append(ports, portOf(p).String())
	}
	title := titleLead + strings.Join(ports, ", ")
	if b.service.Spec.LoadBalancerIP != "" {
		title += " at " + b.service.Spec.LoadBalancerIP
	}
	return title
}

// hasTitle reports whether the Service was last given its ports.
func hasTitle(service *v1.Service) bool {
	last := conditionOf(service)
	// Other messages may quote the Service's author.
	return slices.Contains([]reason{published, addressLeftOut, noNodes, noEndpoints}, reason(last.Reason)) && strings.Contains(last.Message, titleLead)
}

// standing puts first the winners that ask for what they have, and then those that were changed.
func (b *bid) standing() int {
	switch {
	case !hasTitle(b.service):
		return 2
	case strings.HasSuffix(conditionOf(b.service).Message, b.title()):
		return 0
	}
	return 1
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
