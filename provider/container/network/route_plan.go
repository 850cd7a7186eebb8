//go:build linux

package network

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/vkubelet/vkubelet/provider"
)

// No node's range is wider than these; such a route would stand in for the default one.
const widestIPv4, widestIPv6 = 8, 32

// routePlan is what a topology calls for on this host.
type routePlan struct {
	provider.Routing
	// exempt are the ranges of other nodes' pods. They do not depend on having a
	// route, so that no connection is masqueraded while a link comes back.
	exempt []netip.Prefix
	// add and drop bring the table into line.
	add  []hop
	drop []netlink.Route
	// owners names the node of each range that is given to one.
	owners map[netip.Prefix]string
	// addresses are the host's.
	addresses []hostAddress
}

// planner judges the peers against the host as it is.
type planner struct {
	provider.Topology
	table routeTable
	// vital are the addresses that the host must go on reaching as it does.
	vital []vitalAddress
	// given are the ranges that peers have got so far.
	given []netip.Prefix
	plan  routePlan
}

type vitalAddress struct {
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
	p := planner{Topology: topology, table: table, plan: routePlan{addresses: addresses, owners: map[netip.Prefix]string{}}}
	p.findVital()
	p.plan.Fault = p.fault()

	var wanted []hop
	for _, peer := range p.Peers {
		for _, cidr := range peer.PodCIDRs {
			if !p.speaks(cidr.Addr()) {
				continue
			}
			switch h, cause := p.place(peer, cidr); {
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
	if _, err := parsePodCIDRs(texts(p.Self.PodCIDRs)); err != nil {
		return err.Error()
	}
	for _, cidr := range p.Self.PodCIDRs {
		for _, elder := range p.Peers[:p.SelfIndex] {
			if slices.Contains(elder.PodCIDRs, cidr) {
				return fmt.Sprintf("the older node %s has the pod CIDR %s too, so other nodes route it there: "+
					"delete one of the two Nodes, and give it another range if it registers again", elder.Name, cidr)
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
		case !slices.ContainsFunc(p.plan.addresses, func(a hostAddress) bool { return a.Addr() == address && a.running }):
			return fmt.Sprintf("the Node's address %s is on no link of this host that is up: bring it back, or correct %s and restart the agent", address, variable)
		}
	}
	return ""
}

// speaks reports whether this node has any use for routes of the address's family.
func (p *planner) speaks(like netip.Addr) bool {
	return ofFamily(p.Self.Addresses, like).IsValid() ||
		slices.ContainsFunc(p.Self.PodCIDRs, func(own netip.Prefix) bool { return own.Addr().Is4() == like.Is4() })
}

// place returns the route to a peer's range, or the cause of there being none.
func (p *planner) place(peer provider.Peer, cidr netip.Prefix) (hop, string) {
	if harm := p.harm(cidr); harm != "" {
		return hop{}, harm
	}
	p.plan.exempt = append(p.plan.exempt, cidr)

	via := ofFamily(peer.Addresses, cidr.Addr())
	switch {
	case !via.IsValid():
		return hop{}, "that node has no " + familyName(cidr.Addr()) + " InternalIP"
	case slices.Contains(p.Self.Addresses, via) || slices.ContainsFunc(p.plan.addresses, func(a hostAddress) bool { return a.Addr() == via }):
		return hop{}, fmt.Sprintf("its address %s is this host's own", via)
	case !via.IsGlobalUnicast() || slices.ContainsFunc(p.Self.PodCIDRs, func(own netip.Prefix) bool { return own.Contains(via) }):
		return hop{}, fmt.Sprintf("its address %s is not that of another machine", via)
	}
	if i := slices.IndexFunc(p.given, cidr.Overlaps); i >= 0 {
		return hop{}, fmt.Sprintf("it overlaps %s of the older node %s", p.given[i], p.plan.owners[p.given[i]])
	}
	p.given, p.plan.owners[cidr] = append(p.given, cidr), peer.Name

	h := hop{cidr, via, p.table.linkTo(via)}
	foreign := p.table.foreign[cidr]
	if i := slices.IndexFunc(foreign, func(route netlink.Route) bool { return addressOf(route.Gw) != via }); i >= 0 {
		return hop{}, "the host has another route to it" + describeGateways(foreign[i]) + ", which is left alone"
	}
	if h.link == 0 && len(foreign) == 0 {
		return hop{}, fmt.Sprintf("its address %s is on no subnet of this host", via)
	}
	return h, ""
}

// harm says what a route to the range would cut this host off from.
func (p *planner) harm(cidr netip.Prefix) string {
	if cidr.Bits() < widestIPv4 || cidr.Addr().Is6() && cidr.Bits() < widestIPv6 || !cidr.Addr().IsGlobalUnicast() || cidr.Addr().Is4In6() {
		return "it is too wide, or too special, to be one node's range"
	}
	if i := slices.IndexFunc(p.Self.PodCIDRs, cidr.Overlaps); i >= 0 {
		return fmt.Sprintf("it overlaps this node's pod CIDR %s", p.Self.PodCIDRs[i])
	}
	for _, vital := range p.vital {
		if cidr.Contains(vital.Addr) {
			return fmt.Sprintf("it covers %s, %s", vital.Addr, vital.what)
		}
	}
	for _, address := range p.plan.addresses {
		// Where this node's own range is cut out of a wide subnet, so may the others' be.
		subnet := address.Masked()
		if cidr.Overlaps(subnet) && (cidr.Contains(address.Addr()) || !slices.ContainsFunc(p.Self.PodCIDRs, subnet.Overlaps)) {
			return fmt.Sprintf("it overlaps %s, the subnet of %s", subnet, address.link)
		}
	}
	return ""
}

func (p *planner) findVital() {
	for _, address := range p.Self.Addresses {
		p.vital = append(p.vital, vitalAddress{address, "this node's address"})
	}
	for _, address := range p.APIServer {
		p.vital = append(p.vital, vitalAddress{address, "the API server"})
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
		p.vital = append(p.vital, vitalAddress{gateway, "a gateway of this host"})
	}
	for _, peer := range p.Peers {
		for _, address := range peer.Addresses {
			// Only a neighbour's counts, or one wrong address would take another node's route away.
			if p.table.linkTo(address) != 0 {
				p.vital = append(p.vital, vitalAddress{address, "the address of node " + peer.Name})
			}
		}
	}
}

func describeGateways(route netlink.Route) string {
	if gateways := gatewaysOf(route); len(gateways) > 0 {
		return " through " + strings.Join(texts(gateways), " and ")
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

func texts[T fmt.Stringer](values []T) []string {
	all := make([]string, len(values))
	for i, value := range values {
		all[i] = value.String()
	}
	return all
}
