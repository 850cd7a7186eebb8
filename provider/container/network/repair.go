//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

// repairPeriod leaves time for a second try within a minute of a flush.
const repairPeriod = 20 * time.Second

// maintain prepares the host ahead of the first pod, and then undoes each flush of the
// firewall. While the firewall stays the same, a check costs a few system calls and no process.
func (n *Network) maintain(ctx context.Context) {
	// intact is the last state of the host that needed no repair.
	var intact, warned string
	state := func() string { return fmt.Sprint(n.host.PodCIDRs(), firewallVersion()) }
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		before := state()
		if !n.uncheckedPorts.Swap(false) && before == intact {
			return
		}
		intact = ""
		err := n.repair(ctx)
		if err != nil {
			// Another program may have added the same chain at that moment.
			err = n.repair(ctx)
		}
		if err == nil {
			warned = ""
			// Only a pass that saw no change, its own included, shows that the state is intact.
			if state() == before {
				intact = before
			}
		} else if ctx.Err() == nil && err.Error() != warned {
			warned = err.Error()
			n.host.Log.Warn("cannot set up the pod network's bridge or firewall rules; trying again", "error", err)
		}
	}, n.repairPeriod)
}

func (n *Network) repair(ctx context.Context) error {
	err := n.ensureKubeletChains(ctx)
	if n.options.Bridge {
		err = errors.Join(err, n.bridge.repair(ctx))
	}
	return errors.Join(err, n.repairHostPorts(ctx))
}

// firewallVersion is a text that changes when the host's rules do, under either kind of iptables.
func firewallVersion() string {
	return fmt.Sprintf("%x %x %x", nftGeneration(),
		legacyLayouts("/proc/net/ip_tables_names", unix.AF_INET, unix.SOL_IP),
		legacyLayouts("/proc/net/ip6_tables_names", unix.AF_INET6, unix.SOL_IPV6))
}

// nftGeneration is the kernel's count of changes, or nil if it has no nftables.
func nftGeneration() []byte {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0)
	request.AddData(&nl.Nfgenmsg{Version: nl.NFNETLINK_V0})
	answers, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	if err != nil || len(answers) == 0 {
		return nil
	}
	attributes, _ := nl.ParseRouteAttr(answers[0][nl.SizeofNfgenmsg:])
	for _, attribute := range attributes {
		if attribute.Attr.Type == unix.NFTA_GEN_ID {
			return attribute.Value
		}
	}
	return nil
}

// legacyLayouts gives each table's size, and where its built-in chains begin and end.
// It asks only for the listed tables, since asking for another would create it.
func legacyLayouts(list string, domain, level int) (layouts []byte) {
	// IPT_SO_GET_INFO, and the size of its struct ipt_getinfo, which starts with the table's name.
	const getInfo, infoSize = 64, 84
	names, _ := os.ReadFile(list)
	if len(names) == 0 {
		return nil
	}
	socket, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(socket)
	for name := range strings.FieldsSeq(string(names)) {
		var info [infoSize]byte
		copy(info[:], name)
		size := uint32(infoSize)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), uintptr(level), getInfo,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
		if errno == 0 {
			layouts = append(layouts, info[:]...)
		}
	}
	return layouts
}
