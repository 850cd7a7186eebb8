//go:build linux

package network

import (
	"fmt"
	"os"
	"strings"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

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
