//go:build linux

package routes

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/container/network"
)

const (
	// routeProtocol marks our routes. Neither the kernel nor iproute2 has a name for it.
	routeProtocol = 118
	// ipv6Metric is what the kernel gives an IPv6 route that names none.
	ipv6Metric = 1024
)

// peerRoute is a route to another node's pods.
type peerRoute struct {
	to   netip.Prefix
	via  netip.Addr
	link int
}

// routeTable is the kernel's main table, at one moment.
type routeTable struct {
	// ours have our protocol number, but someone may have changed them.
	ours    []netlink.Route
	foreign map[netip.Prefix][]netlink.Route
	// direct are the foreign routes that need no gateway.
	direct []netlink.Route
}

func readRouteTable() (routeTable, error) {
	routes, err := network.RetryDump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return routeTable{}, fmt.Errorf("list the host's routes: %w", err)
	}
	table := routeTable{foreign: map[netip.Prefix][]netlink.Route{}}
	for _, route := range routes {
		if route.Family != unix.AF_INET && route.Family != unix.AF_INET6 {
			continue
		}
		// IPv6 merges routes of one metric, and shows only the first one's protocol.
		// Any of the parts may be ours; deleteRoute leaves those that are not.
		merged := route.Family == unix.AF_INET6 && len(route.MultiPath) > 0
		if merged || route.Protocol == routeProtocol {
			table.ours = append(table.ours, route)
		}
		if merged || route.Protocol != routeProtocol {
			to := prefixOf(route.Dst)
			table.foreign[to] = append(table.foreign[to], route)
			if route.Type == unix.RTN_UNICAST && len(gatewaysOf(route)) == 0 && route.Via == nil && to.Bits() > 0 {
				table.direct = append(table.direct, route)
			}
		}
	}
	return table, nil
}

// linkTo returns the link on which the address is a neighbour, or zero.
func (t routeTable) linkTo(address netip.Addr) int {
	var best netlink.Route
	longest := 0
	for _, route := range t.direct {
		to := prefixOf(route.Dst)
		if to.Contains(address) && (to.Bits() > longest || to.Bits() == longest && route.Priority < best.Priority) {
			best, longest = route, to.Bits()
		}
	}
	return best.LinkIndex
}

// compare returns the routes that the table lacks, and those of our routes that are not wanted.
func (t routeTable) compare(wanted []peerRoute) (missing []peerRoute, stale []netlink.Route) {
	absent := make(map[peerRoute]bool, len(wanted))
	for _, h := range wanted {
		absent[h] = true
	}
	for _, route := range t.ours {
		h := peerRoute{prefixOf(route.Dst), addressOf(route.Gw), route.LinkIndex}
		if absent[h] && route.Tos == 0 && route.Priority == h.route().Priority {
			delete(absent, h)
		} else {
			stale = append(stale, route)
		}
	}
	return slices.DeleteFunc(slices.Clone(wanted), func(h peerRoute) bool { return !absent[h] }), stale
}

func (h peerRoute) route() *netlink.Route {
	route := &netlink.Route{
		Dst: &net.IPNet{IP: h.to.Addr().AsSlice(), Mask: net.CIDRMask(h.to.Bits(), h.to.Addr().BitLen())},
		Gw:  h.via.AsSlice(), LinkIndex: h.link, Protocol: routeProtocol,
	}
	if h.via.Is6() {
		route.Priority = ipv6Metric
	}
	return route
}

// deleteRoute names our protocol, so the kernel itself spares every other route.
func deleteRoute(route netlink.Route) error {
	gateways := []net.IP{route.Gw}
	if route.Family == unix.AF_INET6 && len(route.MultiPath) > 0 {
		gateways = gatewaysOf(route)
	}
	for _, gateway := range gateways {
		err := netlink.RouteDel(&netlink.Route{
			Dst: route.Dst, Gw: gateway, LinkIndex: route.LinkIndex, Protocol: routeProtocol,
			Priority: route.Priority, Tos: route.Tos, Scope: route.Scope, Type: route.Type,
		})
		if err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("the kernel refuses to delete the route to %s: %w", route.Dst, err)
		}
	}
	return nil
}

func gatewaysOf(route netlink.Route) []net.IP {
	var gateways []net.IP
	if route.Gw != nil {
		gateways = append(gateways, route.Gw)
	}
	for _, next := range route.MultiPath {
		if next.Gw != nil {
			gateways = append(gateways, next.Gw)
		}
	}
	return gateways
}

// hostAddress is one of this host's, with the length of its subnet.
type hostAddress struct {
	netip.Prefix
	link string
	// running says that the link is up and has a carrier.
	running bool
}

func readHostAddresses() ([]hostAddress, error) {
	listed, err := network.RetryDump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	var addresses []hostAddress
	links := map[int]netlink.Link{}
	for _, address := range listed {
		if address.IP.IsLinkLocalUnicast() {
			continue
		}
		link := links[address.LinkIndex]
		if link == nil {
			if link, err = netlink.LinkByIndex(address.LinkIndex); errors.As(err, new(netlink.LinkNotFoundError)) {
				continue
			} else if err != nil {
				return nil, fmt.Errorf("read the link of %s: %w", address.IP, err)
			}
			links[address.LinkIndex] = link
		}
		addresses = append(addresses, hostAddress{prefixOf(address.IPNet), link.Attrs().Name, link.Attrs().RawFlags&unix.IFF_LOWER_UP != 0})
	}
	return addresses, nil
}

func addressOf(ip net.IP) netip.Addr {
	address, _ := netip.AddrFromSlice(ip)
	return address.Unmap()
}

func prefixOf(subnet *net.IPNet) netip.Prefix {
	bits, _ := subnet.Mask.Size()
	return netip.PrefixFrom(addressOf(subnet.IP), bits)
}
