//go:build linux

package network

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/vkubelet/vkubelet/provider/container/namespace"
)

const (
	ethernetMTU = 1500
	minIPv6MTU  = 1280

	// guessedMTUFile is in the bridge's folder from when the bridge is made with no default
	// route, as with the uplink down, until it and its pods have the MTU of one.
	guessedMTUFile = "mtu-guessed"
)

// uplinkMTU is the smallest MTU among the default routes, or zero if there is none.
func uplinkMTU(cidrs []netip.Prefix) int {
	var mtus []int
	floor := 0
	for _, cidr := range cidrs {
		f := familyOf(cidr)
		if cidr.Addr().Is6() {
			floor = minIPv6MTU
		}
		// A route that cannot be read is as good as none.
		routes, _ := RetryDump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, f.number) })
		for _, route := range routes {
			if route.Dst != nil && route.Dst.String() != f.everywhere {
				continue
			}
			if link, err := netlink.LinkByIndex(route.LinkIndex); err == nil && link.Attrs().Flags&net.FlagLoopback == 0 {
				mtus = append(mtus, cmp.Or(route.MTU, link.Attrs().MTU))
			}
		}
	}
	if len(mtus) == 0 {
		return 0
	}
	return max(floor, slices.Min(mtus))
}

// initialMTU is that of a new bridge.
func initialMTU(dataDir string, cidrs []netip.Prefix) (int, error) {
	guessed := filepath.Join(dataDir, guessedMTUFile)
	if mtu := uplinkMTU(cidrs); mtu != 0 {
		return mtu, os.RemoveAll(guessed)
	}
	return ethernetMTU, os.WriteFile(guessed, nil, 0o600)
}

// dueMTU is zero unless the bridge's MTU is a guess, and there is a default route by now.
func (b *bridge) dueMTU() int {
	if _, err := os.Stat(filepath.Join(b.dataDir, guessedMTUFile)); err != nil {
		return 0
	}
	return uplinkMTU(b.cidrs())
}

// correctMTU replaces a guessed MTU, on the bridge and on both ends of each pod's link.
func (n *Network) correctMTU() error {
	mtu := n.bridge.dueMTU()
	if mtu == 0 {
		return nil
	}
	bridge, err := findLink()
	if err != nil || bridge == nil {
		return err
	}
	links, err := RetryDump(netlink.LinkList)
	if err != nil {
		return err
	}
	var wrong []netlink.Link
	for _, link := range links {
		if attrs := link.Attrs(); attrs.MTU != mtu && (attrs.Index == bridge.Attrs().Index || attrs.MasterIndex == bridge.Attrs().Index) {
			wrong = append(wrong, link)
		}
	}
	// The file stays until a pass finds nothing to correct, as a pod may get the old MTU during one.
	if len(wrong) == 0 {
		return os.RemoveAll(filepath.Join(n.bridge.dataDir, guessedMTUFile))
	}
	n.host.Log.Info("giving the bridge and its pods the MTU of the default route", "mtu", mtu)
	if err := n.setPodsMTU(mtu); err != nil {
		return err
	}
	for _, link := range wrong {
		err = errors.Join(err, netlink.LinkSetMTU(link, mtu))
	}
	return err
}

func (n *Network) setPodsMTU(mtu int) error {
	uids, err := n.attachedPods()
	for _, uid := range uids {
		path, _ := n.statePath(uid) // attachedPods has checked the UID.
		state := readStateAt(path, uid)
		if state == nil || state.Config.Name != bridgeNetwork || !namespace.Pinned(state.Netns) {
			continue
		}
		if failure := namespace.SetMTU(state.Netns, podInterface, mtu); failure != nil {
			err = errors.Join(err, fmt.Errorf("set the MTU of pod %s: %w", uid, failure))
		}
	}
	return err
}
