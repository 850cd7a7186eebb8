//go:build linux

package network

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	cnitypes "github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// RetryDump repeats a netlink listing that a change has interrupted, up to 20 times.
func RetryDump[T any](list func() ([]T, error)) (all []T, err error) {
	for range 20 {
		if all, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return all, err
}

// findLink returns nil when there is no bridge.
func findLink() (netlink.Link, error) {
	link, err := netlink.LinkByName(BridgeName)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil, nil
	}
	return link, err
}

// otherOwner is the state folder of another agent that uses the bridge. The link's alias names its address pool.
func otherOwner(link netlink.Link, dataDir string) string {
	if link == nil {
		return ""
	}
	ours, _ := os.Stat(dataDir)
	theirs, err := os.Stat(link.Attrs().Alias)
	if err != nil || os.SameFile(ours, theirs) {
		return ""
	}
	return filepath.Dir(link.Attrs().Alias)
}

// ensureLink makes the bridge the gateway of exactly these ranges, and returns its MTU.
func ensureLink(dataDir string, cidrs []netip.Prefix) (int, error) {
	link, err := findLink()
	if err != nil {
		return 0, err
	}
	if link == nil {
		if link, err = addLink(dataDir, cidrs); err != nil {
			return 0, err
		}
	}
	if other := otherOwner(link, dataDir); other != "" {
		return 0, fmt.Errorf("it belongs to the agent that keeps its state in %s; a host has room for one bridge network", other)
	}
	if err := netlink.LinkSetAlias(link, dataDir); err != nil {
		return 0, err
	}
	if slices.ContainsFunc(cidrs, func(cidr netip.Prefix) bool { return cidr.Addr().Is6() }) {
		// Looking for duplicates of the link-local address would cut the first pod off for a second or two.
		if err := os.WriteFile("/proc/sys/net/ipv6/conf/"+BridgeName+"/accept_dad", []byte("0"), 0o600); err != nil {
			return 0, fmt.Errorf("the Node has an IPv6 pod CIDR: %w", err)
		}
	}
	if err := setGateways(link, cidrs); err != nil {
		return 0, err
	}
	return link.Attrs().MTU, netlink.LinkSetUp(link)
}

func addLink(dataDir string, cidrs []netip.Prefix) (netlink.Link, error) {
	mtu, err := initialMTU(dataDir, cidrs)
	if err != nil {
		return nil, err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = BridgeName
	// Without an address of its own a bridge takes a port's, and changes it
	// under the other pods' ARP caches when that port goes.
	sum := sha256.Sum256([]byte(cidrs[0].String()))
	attrs.HardwareAddr = append(net.HardwareAddr{0x02}, sum[:5]...)
	if err := netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs}); err != nil {
		return nil, err
	}
	link, err := netlink.LinkByName(BridgeName)
	if err != nil {
		return nil, err
	}
	// Only an MTU set after creation stays when the last port goes.
	link.Attrs().MTU = mtu
	return link, netlink.LinkSetMTU(link, mtu)
}

func gatewayOf(cidr netip.Prefix) netip.Prefix {
	return netip.PrefixFrom(cidr.Addr().Next(), cidr.Bits())
}

// isGatewayOf reports whether the bridge is up, and has the gateway's address in each range.
func isGatewayOf(cidrs []netip.Prefix) bool {
	link, err := findLink()
	if err != nil || link == nil || link.Attrs().Flags&net.FlagUp == 0 {
		return false
	}
	present, _ := addressesOf(link)
	return !slices.ContainsFunc(cidrs, func(cidr netip.Prefix) bool {
		return !slices.ContainsFunc(present, func(a netlink.Addr) bool { return a.IPNet.String() == gatewayOf(cidr).String() })
	})
}

// linkCIDRs returns the ranges of which the bridge is the gateway, if it was set up for this address pool.
func linkCIDRs(dataDir string) (cidrs []netip.Prefix, err error) {
	link, err := findLink()
	if err != nil || link == nil || link.Attrs().Alias != dataDir {
		return nil, err
	}
	present, err := addressesOf(link)
	for _, address := range present {
		if gateway, err := netip.ParsePrefix(address.IPNet.String()); err == nil && !address.IP.IsLinkLocalUnicast() {
			cidrs = append(cidrs, gateway.Masked())
		}
	}
	return cidrs, err
}

func addressesOf(link netlink.Link) ([]netlink.Addr, error) {
	return RetryDump(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
}

func setGateways(link netlink.Link, cidrs []netip.Prefix) error {
	var missing []string
	for _, cidr := range cidrs {
		missing = append(missing, gatewayOf(cidr).String())
	}
	present, err := addressesOf(link)
	if err != nil {
		return err
	}
	for _, address := range present {
		if i := slices.Index(missing, address.IPNet.String()); i >= 0 {
			missing = slices.Delete(missing, i, i+1)
		} else if !address.IP.IsLinkLocalUnicast() {
			// A Node that registers again may get other ranges, and its old ones go to another Node.
			if err := netlink.AddrDel(link, &address); err != nil {
				return fmt.Errorf("remove the address %s: %w", address.IPNet, err)
			}
		}
	}
	for _, gateway := range missing {
		address, err := netlink.ParseAddr(gateway)
		if err != nil {
			return err
		}
		address.Flags = unix.IFA_F_NODAD
		if err := netlink.AddrAdd(link, address); err != nil {
			return fmt.Errorf("add the address %s: %w", gateway, err)
		}
	}
	return nil
}

// deleteVeth deletes a pod's veth pair from the bridge, and reports whether it did.
// The kernel drops the links at once, but then blocks the caller for tens of
// milliseconds while it frees them. The plugin would wait for that, and deleteVeth does not.
func deleteVeth(added cnitypes.Result) bool {
	link := hostVeth(added)
	if link == nil {
		return false
	}
	updates, stop := make(chan netlink.LinkUpdate), make(chan struct{})
	defer close(stop)
	if netlink.LinkSubscribe(updates, stop) != nil {
		return false
	}
	gone := make(chan bool, 2)
	go func() { gone <- netlink.LinkDel(link) == nil }()
	go func() {
		// The subscription ends only if it is read to its end.
		for update := range updates {
			// The same message in the bridge's family only says that a port has left.
			if update.Header.Type == unix.RTM_DELLINK && update.Family == unix.AF_UNSPEC && int(update.Index) == link.Attrs().Index {
				gone <- true
			}
		}
	}()
	return <-gone
}

func hostVeth(added cnitypes.Result) netlink.Link {
	result, err := current.NewResultFromResult(added)
	if err != nil {
		return nil
	}
	for _, made := range result.Interfaces {
		if made.Sandbox != "" {
			continue
		}
		if link, err := netlink.LinkByName(made.Name); err == nil && link.Type() == "veth" {
			return link
		}
	}
	return nil
}
