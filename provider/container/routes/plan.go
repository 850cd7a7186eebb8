//go:build linux

package routes

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/network"
)

// No node's range is wider than these; such a route would stand in for the default one.
const widestIPv4, widestIPv6 = 8, 32

// routePlan is what a topology calls for on this host.
type routePlan struct {
	provider.Routing
	// exempt are the ranges of other nodes' pods. They do not depend on having a
	// route, so that no connection is masqueraded while a link comes back.
	exempt []netip.Prefix
	// add and drop are the changes that the table needs.
	add  []peerRoute
	drop []netlink.Route
	// owners names the node of each range that is given to one.
	owners map[netip.Prefix]string
}

// planner decides which peers can have a route, given the host as it is.
type planner struct {
	provider.Topology
	table     routeTable
	addresses []hostAddress
	// protected are the addresses that no route to pods may cover.
	protected []protectedAddress
	// assigned are the ranges that have been given to a peer so far.
	assigned []netip.Prefix
	plan     routePlan
}

type protectedAddress struct {
	netip.Addr
	what string
}

// planRoutes only reads the host.
func planRoutes(topology provider.Topology) (routePlan, error) {
	table, err := readRouteTable()
	if err != nil {
		return routePlan{}, err
	}
	addresses, err := readHostAddresses()
	if err != nil {
		return routePlan{}, err
	}
	p := planner{Topology: topology, table: table, addresses: addresses, plan: routePlan{owners: map[netip.Prefix]string{}}}
	p.findProtected()
	p.plan.Fault = p.fault()

	var wanted []peerRoute
	for _, peer := range p.Peers {
		for _, cidr := range peer.PodCIDRs {
			if !p.usesFamily(cidr.Addr()) {
				continue
			}
			switch h, cause := p.routeTo(peer, cidr); {
			case cause != "":
				p.plan.Unrouted = append(p.plan.Unrouted, provider.Unrouted{Node: peer.Name, CIDR: cidr, Cause: cause})
			case len(table.foreign[cidr]) > 0:
				p.plan.Routed++
			default:
				wanted = append(wanted, h)
			}
		}
	}
	p.plan.add, p.plan.drop = table.compare(wanted)
	p.plan.Routed += len(wanted) - len(p.plan.add)
	return p.plan, nil
}

// fault says why other nodes cannot route to this one.
func (p *planner) fault() string {
	if _, err := network.ParsePodCIDRs(toStrings(p.Self.PodCIDRs)); err != nil {
		return err.Error()
	}
	for _, cidr := range p.Self.PodCIDRs {
		for _, older := range p.Peers[:p.SelfIndex] {
			if slices.Contains(older.PodCIDRs, cidr) {
				return fmt.Sprintf("the older node %s has the pod CIDR %s too, so other nodes route it there: "+
					"delete one of the two Nodes, and give it another range if it registers again", older.Name, cidr)
			}
		}
		address := ofFamily(p.Self.Addresses, cidr.Addr())
		variable := "VKUBELET_NODE_SECOND_IP"
		if slices.Index(p.Self.Addresses, address) == 0 {
			variable = "VKUBELET_NODE_IP"
		}
		switch {
		case !address.IsValid():
			return fmt.Sprintf("the Node has the pod CIDR %s, but no %s address for other nodes to route it through: "+
				"set VKUBELET_NODE_IP and VKUBELET_NODE_SECOND_IP to one address of each family", cidr, familyName(cidr.Addr()))
		case !address.IsGlobalUnicast():
			if len(p.Peers) > 0 {
				return fmt.Sprintf("other nodes cannot route through the Node's address %s: set %s to one on their subnet", address, variable)
			}
		case !slices.ContainsFunc(p.addresses, func(a hostAddress) bool { return a.Addr() == address && a.running }):
			return fmt.Sprintf("the Node's address %s is on no link of this host that is up: bring it back, or correct %s and restart the agent", address, variable)
		}
	}
	return ""
}

// usesFamily reports whether this node has an address or a pod CIDR of the same family as like.
func (p *planner) usesFamily(like netip.Addr) bool {
	return ofFamily(p.Self.Addresses, like).IsValid() ||
		slices.ContainsFunc(p.Self.PodCIDRs, func(own netip.Prefix) bool { return own.Addr().Is4() == like.Is4() })
}

// routeTo returns the route to a peer's range, or the cause of there being none.
func (p *planner) routeTo(peer provider.Peer, cidr netip.Prefix) (peerRoute, string) {
	if conflict := p.conflict(cidr); conflict != "" {
		return peerRoute{}, conflict
	}
	p.plan.exempt = append(p.plan.exempt, cidr)

	via := ofFamily(peer.Addresses, cidr.Addr())
	switch {
	case !via.IsValid():
		return peerRoute{}, "that node has no " + familyName(cidr.Addr()) + " InternalIP"
	case slices.Contains(p.Self.Addresses, via) || slices.ContainsFunc(p.addresses, func(a hostAddress) bool { return a.Addr() == via }):
		return peerRoute{}, fmt.Sprintf("its address %s is this host's own", via)
	case !via.IsGlobalUnicast() || slices.ContainsFunc(p.Self.PodCIDRs, func(own netip.Prefix) bool { return own.Contains(via) }):
		return peerRoute{}, fmt.Sprintf("its address %s is not that of another machine", via)
	}
	if i := slices.IndexFunc(p.assigned, cidr.Overlaps); i >= 0 {
		return peerRoute{}, fmt.Sprintf("it overlaps %s of the older node %s", p.assigned[i], p.plan.owners[p.assigned[i]])
	}
	p.assigned = append(p.assigned, cidr)
	p.plan.owners[cidr] = peer.Name

	h := peerRoute{cidr, via, p.table.linkTo(via)}
	foreign := p.table.foreign[cidr]
	if i := slices.IndexFunc(foreign, func(route netlink.Route) bool { return addressOf(route.Gw) != via }); i >= 0 {
		return peerRoute{}, "the host has another route to it" + describeGateways(foreign[i]) + ", which is left alone"
	}
	if h.link == 0 && len(foreign) == 0 {
		return peerRoute{}, fmt.Sprintf("its address %s is on no subnet of this host", via)
	}
	return h, ""
}

// conflict says what a route to the range would cut this host off from, or is empty.
func (p *planner) conflict(cidr netip.Prefix) string {
	if cidr.Bits() < widestIPv4 || cidr.Addr().Is6() && cidr.Bits() < widestIPv6 || !cidr.Addr().IsGlobalUnicast() || cidr.Addr().Is4In6() {
		return "it is too wide, or too special, to be one node's range"
	}
	if i := slices.IndexFunc(p.Self.PodCIDRs, cidr.Overlaps); i >= 0 {
		return fmt.Sprintf("it overlaps this node's pod CIDR %s", p.Self.PodCIDRs[i])
	}
	for _, protected := range p.protected {
		if cidr.Contains(protected.Addr) {
			return fmt.Sprintf("it covers %s, %s", protected.Addr, protected.what)
		}
	}
	for _, address := range p.addresses {
		// Where this node's own range is cut out of a wide subnet, so may the others' be.
		subnet := address.Masked()
		if cidr.Overlaps(subnet) && (cidr.Contains(address.Addr()) || !slices.ContainsFunc(p.Self.PodCIDRs, subnet.Overlaps)) {
			return fmt.Sprintf("it overlaps %s, the subnet of %s", subnet, address.link)
		}
	}
	return ""
}

func (p *planner) findProtected() {
	for _, address := range p.Self.Addresses {
		p.protected = append(p.protected, protectedAddress{address, "this node's address"})
	}
	for _, address := range p.APIServer {
		p.protected = append(p.protected, protectedAddress{address, "the API server"})
	}
	var gateways []netip.Addr
	for _, routes := range p.table.foreign {
		for _, route := range routes {
			for _, gateway := range gatewaysOf(route) {
				gateways = append(gateways, addressOf(gateway))
			}
		}
	}
	// In a fixed order, so that the same host gives the same message.
	slices.SortFunc(gateways, netip.Addr.Compare)
	for _, gateway := range slices.Compact(gateways) {
		p.protected = append(p.protected, protectedAddress{gateway, "a gateway of this host"})
	}
	for _, peer := range p.Peers {
		for _, address := range peer.Addresses {
			// Only a neighbour's counts, or one wrong address would take another node's route away.
			if p.table.linkTo(address) != 0 {
				p.protected = append(p.protected, protectedAddress{address, "the address of node " + peer.Name})
			}
		}
	}
}

func describeGateways(route netlink.Route) string {
	if gateways := gatewaysOf(route); len(gateways) > 0 {
		return " through " + strings.Join(toStrings(gateways), " and ")
	}
	return ""
}

// ofFamily returns the first address of the same family as like, or an invalid one.
func ofFamily(addresses []netip.Addr, like netip.Addr) netip.Addr {
	for _, address := range addresses {
		if address.Is4() == like.Is4() {
			return address
		}
	}
	return netip.Addr{}
}

func familyName(address netip.Addr) string {
	if address.Is4() {
		return "IPv4"
	}
	return "IPv6"
}

func toStrings[T fmt.Stringer](values []T) []string {
	all := make([]string, len(values))
	for i, value := range values {
		all[i] = value.String()
	}
	return all
}
