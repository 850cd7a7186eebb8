//go:build linux

package network

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"
	"unsafe"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	cnitypes "github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/container/namespace"
)

// repairPeriod leaves time for a second try within a minute of a flush.
const repairPeriod = 20 * time.Second

// maintain prepares the host ahead of the first pod, and then undoes each flush of the
// firewall. While the firewall stays the same, a check costs a few system calls and no process.
func (n *Network) maintain(ctx context.Context) {
	// intact is the last state of the host that needed no repair.
	var intact, warned string
	state := func() string { return fmt.Sprint(n.host.PodCIDRs(), firewallVersion(), n.bridge.dueMTU()) }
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
			if state() == before && n.bridge.dueMTU() == 0 {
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
		err = errors.Join(err, n.bridge.repair(ctx), n.correctMTU())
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

// The chains that all users of the portmap plugin share.
const (
	// portmapChain has a jump to each pod's own chain.
	portmapChain     = "CNI-HOSTPORT-DNAT"
	portmapMarkChain = "CNI-HOSTPORT-SETMARK"
	portmapMasqChain = "CNI-HOSTPORT-MASQ"
)

// repairHostPorts runs portmap again for each attached pod whose rules are gone.
func (n *Network) repairHostPorts(ctx context.Context) error {
	uids, err := n.attachedPods()
	seen := natChains{}
	for _, uid := range uids {
		if failure := n.repairHostPortsOf(ctx, uid, seen); failure != nil {
			err = errors.Join(err, fmt.Errorf("restore the host ports of pod %s: %w", uid, failure))
		}
	}
	return err
}

// repairHostPortsOf skips a pod that is being attached or detached, and one whose state is damaged.
func (n *Network) repairHostPortsOf(ctx context.Context, uid types.UID, seen natChains) error {
	state, file := n.openStateWithPorts(uid)
	if state == nil {
		return nil
	}
	defer unlock(file)
	list, _ := state.Config.list() // readState has tried it
	call := state.runtimeConf(state.Netns)
	result, _ := n.cni(file).GetNetworkListCachedResult(list, call)
	i := slices.IndexFunc(list.Plugins, func(plugin *libcni.PluginConfig) bool {
		return plugin.Network.Type == "portmap" && plugin.Network.Capabilities["portMappings"]
	})
	if i < 0 || result == nil || !namespace.Pinned(state.Netns) {
		return nil
	}
	ips, _ := podIPs(result) // A damaged result has none.
	forwards := seen.forward
	if usesNftables(list.Plugins[i]) {
		forwards = nftablesForward
	}
	if !slices.ContainsFunc(ips, func(ip string) bool {
		f := familyOfAddress(netip.MustParseAddr(ip))
		return state.Arguments.publishesIn(f) && !forwards(ctx, f, uid)
	}) {
		return nil
	}
	if !tryLock(file) {
		// The next repair tries again.
		n.uncheckedPorts.Store(true)
		return nil
	}
	n.host.Log.Info("restoring a pod's host ports after a flush of the firewall", "uid", uid)
	return n.addAgain(ctx, list, list.Plugins[i], call, result, file)
}

func (n *Network) openStateWithPorts(uid types.UID) (*attachmentState, *os.File) {
	path, err := n.statePath(uid)
	if err != nil {
		return nil, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, nil
	}
	if state, err := readState(file, uid); err == nil && len(state.Arguments.Ports) > 0 {
		return state, file
	}
	file.Close()
	return nil, nil
}

// tryLock fails while a plugin works on the pod, and once the file has been removed or replaced.
func tryLock(file *os.File) bool {
	var stat unix.Stat_t
	return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil && unix.Fstat(int(file.Fd()), &stat) == nil && stat.Nlink > 0
}

// addAgain runs one plugin of a list. libcni would overwrite the list's cached result.
func (n *Network) addAgain(ctx context.Context, list *libcni.NetworkConfigList, plugin *libcni.PluginConfig,
	call *libcni.RuntimeConf, previous cnitypes.Result, lock *os.File,
) error {
	path, err := invoke.FindInPath(plugin.Network.Type, n.options.BinDirs)
	if err != nil {
		return err
	}
	conf, err := libcni.InjectConf(plugin, map[string]any{
		"name": list.Name, "cniVersion": list.CNIVersion, "prevResult": previous, "runtimeConfig": call.CapabilityArgs,
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, firewallTimeout)
	defer cancel()
	return invoke.ExecPluginWithoutResult(ctx, path, conf.Bytes, &invoke.Args{
		Command: "ADD", ContainerID: call.ContainerID, NetNS: call.NetNS, IfName: call.IfName,
		PluginArgs: call.Args, Path: strings.Join(n.options.BinDirs, string(os.PathListSeparator)),
	}, &pluginRunner{lock: lock})
}

// publishesIn reports whether any host port is open to the family.
func (a pluginArgs) publishesIn(f ipFamily) bool {
	return slices.ContainsFunc(a.Ports, func(port portMapping) bool {
		ip, unset := netip.ParseAddr(port.HostIP)
		return unset != nil || familyOfAddress(ip) == f
	})
}

// usesNftables reports whether portmap keeps a table of its own instead of using iptables.
func usesNftables(portmap *libcni.PluginConfig) bool {
	var conf struct {
		Backend string `json:"backend"`
	}
	return json.Unmarshal(portmap.Bytes, &conf) == nil && conf.Backend == "nftables" || !ipv4().installed()
}

func nftablesForward(ctx context.Context, f ipFamily, uid types.UID) bool {
	rules, _ := runProgram(ctx, "", "nft", "list", "table", f.nft, "cni_hostport")
	return strings.Contains(rules, `"`+string(uid)+`"`)
}

// natChains lists each chain once. Whole tables can be very large where kube-proxy runs.
type natChains map[natChain][]string

type natChain struct {
	ipFamily
	name string
}

// rules are none for a chain that is missing.
func (c natChains) rules(ctx context.Context, f ipFamily, name string) []string {
	rules, listed := c[natChain{f, name}]
	if !listed {
		all, _ := f.list(ctx, "nat", name)
		rules = slices.DeleteFunc(all, func(line string) bool { return !strings.HasPrefix(line, "-A ") })
		c[natChain{f, name}] = rules
	}
	return rules
}

// forward reports whether every chain on the way to the pod's host ports has its rules.
func (c natChains) forward(ctx context.Context, f ipFamily, uid types.UID) bool {
	rules := func(chain string) []string { return c.rules(ctx, f, chain) }
	entries := rules(portmapChain)
	i := slices.IndexFunc(entries, func(rule string) bool { return strings.Contains(rule, `\"`+string(uid)+`\"`) })
	if i < 0 || !jumpsTo(rules("PREROUTING"), portmapChain) || !jumpsTo(rules("OUTPUT"), portmapChain) {
		return false
	}
	own := rules(entries[i][strings.LastIndex(entries[i], " ")+1:])
	if !jumpsTo(own, portmapMarkChain) {
		return len(own) > 0
	}
	return len(rules(portmapMarkChain)) > 0 && len(rules(portmapMasqChain)) > 0 && jumpsTo(rules("POSTROUTING"), portmapMasqChain)
}
