package machine

import (
	"net"

	"github.com/vishvananda/netlink"
)

// addLink uses a bridge with no ports, since not every kernel has dummy links.
func addLink() error {
	link := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "eth0", Flags: net.FlagUp}}
	if err := netlink.LinkAdd(link); err != nil {
		return err
	}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(IP), Mask: net.CIDRMask(24, 32)}}); err != nil {
		return err
	}
	everywhere := &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}
	return netlink.RouteAdd(&netlink.Route{LinkIndex: link.Index, Dst: everywhere, Scope: netlink.SCOPE_LINK})
}
