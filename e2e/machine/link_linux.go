package machine

import (
	"net"

	"github.com/vishvananda/netlink"
)

func addLink() error {
	// Without an address of its own a bridge borrows a port's, which changes as ports come and go.
	hardware := net.HardwareAddr{0x02, 0, 0, 0, 0, 1}
	link := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: Link, Flags: net.FlagUp, HardwareAddr: hardware}}
	if err := netlink.LinkAdd(link); err != nil {
		return err
	}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(IP), Mask: net.CIDRMask(24, 32)}}); err != nil {
		return err
	}
	everywhere := &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}
	return netlink.RouteAdd(&netlink.Route{LinkIndex: link.Index, Dst: everywhere, Scope: netlink.SCOPE_LINK})
}
