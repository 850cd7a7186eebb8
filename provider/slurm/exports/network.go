//go:build linux

package exports

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"
)

const (
	podLinkName, serviceLinkName = "svc0", "pod0"
	// podLinkIndex lists the link after eth0, even if that is made later, for programs that take the first one.
	podLinkIndex = 255
	mtu          = 65520
	// noLinkLocal is IN6_ADDR_GEN_MODE_NONE.
	noLinkLocal = 1

	threadNamespace = "/proc/thread-self/ns/net"
)

// network is the Services' namespace, joined to this process's own. It is not safe for concurrent use.
type network struct {
	pod, services        *os.File
	podLink, serviceLink netlink.Link
	addresses            sets.Set[netip.Addr]
}

func newNetwork() (_ *network, err error) {
	n := &network{addresses: sets.New[netip.Addr]()}
	defer func() {
		if err != nil {
			n.close()
		}
	}()
	if n.pod, err = os.Open(threadNamespace); err != nil {
		return nil, err
	}
	err = n.away(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a second network namespace (see the sysctl user.max_net_namespaces): %w", err)
		}
		n.services, err = os.Open(threadNamespace)
		return err
	})
	if err != nil {
		return nil, err
	}
	return n, n.join()
}

// join leaves the pod's end without an address, so that eth0's stays the only one.
func (n *network) join() (err error) {
	// With one hardware address, the ends need no ARP, which the sysctls that a namespace inherits may restrict.
	hardware := make(net.HardwareAddr, 6)
	rand.Read(hardware)
	hardware[0] = 2 // unicast, and locally administered
	pair := &netlink.Veth{
		LinkAttrs: netlink.LinkAttrs{Name: podLinkName, Index: podLinkIndex, MTU: mtu, HardwareAddr: hardware, TxQLen: -1},
		PeerName:  serviceLinkName, PeerHardwareAddr: hardware, PeerNamespace: netlink.NsFd(n.services.Fd()), PeerTxQLen: -1,
	}
	if err := netlink.LinkAdd(pair); err != nil {
		return fmt.Errorf("make a veth pair: %w", err)
	}
	if n.podLink, err = bringUp(podLinkName); err != nil {
		return err
	}
	return n.inside(func() (err error) {
		if n.serviceLink, err = bringUp(serviceLinkName); err != nil {
			return err
		}
		return addRoute(n.serviceLink, netip.PrefixFrom(netip.IPv4Unspecified(), 0))
	})
}

func bringUp(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if err == nil {
		_ = netlink.LinkSetIP6AddrGenMode(link, noLinkLocal) // The kernel may have no IPv6.
		err = errors.Join(netlink.LinkSetARPOff(link), netlink.LinkSetUp(link))
	}
	if err != nil {
		return nil, fmt.Errorf("bring %s up: %w", name, err)
	}
	return link, nil
}

// addRoute names no source address, as the route would go with eth0 when the program behind that is started again.
func addRoute(link netlink.Link, to netip.Prefix) error {
	if err := netlink.RouteReplace(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: ipNet(to), Scope: netlink.SCOPE_LINK}); err != nil {
		return fmt.Errorf("add a route to %s: %w", to, err)
	}
	return nil
}

func ipNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), 32)}
}

// add leads an IPv4 address to the Services' namespace for good. What is sent to a Service that
// is no longer exported is then refused, and reaches no host of the site's at that address.
func (n *network) add(ip netip.Addr) error {
	if n.addresses.Has(ip) {
		return nil
	}
	host := netip.PrefixFrom(ip, 32)
	if err := n.inside(func() error { return netlink.AddrReplace(n.serviceLink, &netlink.Addr{IPNet: ipNet(host)}) }); err != nil {
		return fmt.Errorf("add the address %s: %w", ip, err)
	}
	if err := addRoute(n.podLink, host); err != nil {
		return err
	}
	n.addresses.Insert(ip)
	return nil
}

func (n *network) listenTCP(address netip.AddrPort) (listener *net.TCPListener, err error) {
	err = n.inside(func() error {
		listener, err = net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(address))
		return err
	})
	return listener, err
}

func (n *network) listenUDP(address netip.AddrPort) (conn *net.UDPConn, err error) {
	err = n.inside(func() error {
		conn, err = net.ListenUDP("udp4", net.UDPAddrFromAddrPort(address))
		return err
	})
	return conn, err
}

// inside calls work in the Services' namespace. A socket stays in the one where it was made.
func (n *network) inside(work func() error) error {
	return n.away(func() error {
		if err := unix.Setns(int(n.services.Fd()), unix.CLONE_NEWNET); err != nil {
			return os.NewSyscallError("setns", err)
		}
		return work()
	})
}

// away calls work, which may move its thread to another namespace, and moves the thread back.
func (n *network) away(work func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		// Entering the namespace that it is in shows that the thread may come back.
		back := func() error { return os.NewSyscallError("setns", unix.Setns(int(n.pod.Fd()), unix.CLONE_NEWNET)) }
		err := back()
		if err == nil {
			err = work()
			if stuck := back(); stuck != nil {
				done <- stuck
				return // A thread that is still locked ends with its goroutine, and so starts no container there.
			}
		}
		runtime.UnlockOSThread()
		done <- err
	}()
	return <-done
}

// close lets the namespace end with its last socket, and the pair with it.
func (n *network) close() { _, _ = n.pod.Close(), n.services.Close() }
