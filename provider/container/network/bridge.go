//go:build linux

package network

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"
	"github.com/vishvananda/netlink"
	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"
)

// bridge is what the pods of a bridge network share: a link, firewall rules and an address pool.
type bridge struct {
	host    Host
	maxPods int
	// dataDir is host-local's. It exists from before the first change to the host until after the last is undone.
	dataDir string

	// changing is held while the link or the rules are changed. A pod needs it only
	// if the host is not prepared, and can give up the wait.
	changing *semaphore.Weighted
	// prepared holds the ranges for which the host has been prepared.
	prepared atomic.Pointer[[]netip.Prefix]
	// peers are the ranges of other nodes' pods. peersExempt says that both the rules and peersFile have them.
	peers       []netip.Prefix
	peersExempt atomic.Bool
}

func newBridge(host Host, maxPods int) *bridge {
	return &bridge{host: host, maxPods: maxPods, dataDir: filepath.Join(host.StateDir, "ipam"), changing: semaphore.NewWeighted(1)}
}

// cidrs are none until the host has been prepared.
func (b *bridge) cidrs() []netip.Prefix {
	if cidrs := b.prepared.Load(); cidrs != nil {
		return *cidrs
	}
	return nil
}

// configFor prepares the host if need be, and returns the configuration for one pod.
func (b *bridge) configFor(ctx context.Context, args pluginArgs) (cniConfig, error) {
	cidrs, err := ParsePodCIDRs(b.host.PodCIDRs())
	if err != nil {
		return cniConfig{}, err
	}
	mtu, err := b.prepare(ctx, cidrs)
	if err != nil {
		return cniConfig{}, err
	}
	return bridgeConfig(cidrs, mtu, b.dataDir, args)
}

// preparedMTU is zero unless the host is prepared for these ranges.
func (b *bridge) preparedMTU(cidrs []netip.Prefix) int {
	if link, err := findLink(); err == nil && link != nil && slices.Equal(cidrs, b.cidrs()) {
		return link.Attrs().MTU
	}
	return 0
}

func (b *bridge) prepare(ctx context.Context, cidrs []netip.Prefix) (mtu int, err error) {
	if mtu := b.preparedMTU(cidrs); mtu != 0 {
		return mtu, nil
	}
	if err := b.changing.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer b.changing.Release(1)
	if mtu := b.preparedMTU(cidrs); mtu != 0 {
		return mtu, nil
	}
	b.prepared.Store(nil)
	if err := os.MkdirAll(b.dataDir, 0o700); err != nil {
		return 0, err
	}
	if mtu, err = ensureLink(b.dataDir, cidrs); err != nil {
		return 0, fmt.Errorf("set up the bridge %s: %w", BridgeName, err)
	}
	if err := ensureRules(ctx, cidrs, b.peers); err != nil {
		return 0, err
	}
	b.freeOwnerlessAddresses(ctx)
	if _, err := os.Stat("/proc/sys/net/bridge"); err != nil {
		b.host.Log.Warn("pods cannot reach Services or host ports served by pods of this node until the br_netfilter module is loaded")
	}
	if addresses := podAddresses(cidrs); addresses < b.maxPods {
		b.host.Log.Warn("VKUBELET_PODS is more than the Node's pod CIDR has addresses for; further pods will wait for one",
			"pods", b.maxPods, "addresses", addresses)
	}
	b.prepared.Store(&cidrs)
	return mtu, nil
}

// repair follows the Node's ranges, and restores the rules. While the Node has none, its pods keep the last.
func (b *bridge) repair(ctx context.Context) error {
	if cidrs, none := ParsePodCIDRs(b.host.PodCIDRs()); none == nil {
		if _, err := b.prepare(ctx, cidrs); err != nil {
			return err
		}
	}
	if err := b.changing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer b.changing.Release(1)
	if cidrs := b.cidrs(); cidrs != nil {
		return ensureRules(ctx, cidrs, b.peers)
	}
	// An agent that starts without the API server has no Node, but an earlier agent's pods may be running.
	cidrs, err := linkCIDRs(b.dataDir)
	return errors.Join(err, ensureRules(ctx, cidrs, b.peers))
}

func (b *bridge) remove(ctx context.Context) error {
	if err := b.changing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer b.changing.Release(1)
	b.prepared.Store(nil)
	if _, err := os.Stat(b.dataDir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	link, err := findLink()
	if err != nil {
		return err
	}
	if otherOwner(link, b.dataDir) == "" {
		err := removeRules(ctx)
		if link != nil {
			err = errors.Join(err, netlink.LinkDel(link))
		}
		if err != nil {
			return fmt.Errorf("remove the bridge %s: %w", BridgeName, err)
		}
	}
	return os.RemoveAll(b.dataDir)
}

// pool is the folder in which host-local has a file for each address that is reserved.
func (b *bridge) pool() string { return filepath.Join(b.dataDir, bridgeNetwork) }

// poolLockTimeout bounds the wait for host-local's lock, which a stopped plugin may hold.
const poolLockTimeout = 5 * time.Second

// freeOwnerlessAddresses removes the reservations that no DEL would. host-local leaves an empty
// one when it is killed, or the power fails, between reserving an address and naming its owner.
// A failure costs only those addresses, so it holds up no pod.
func (b *bridge) freeOwnerlessAddresses(ctx context.Context) {
	pool := b.pool()
	ctx, cancel := context.WithTimeout(ctx, poolLockTimeout)
	defer cancel()
	lock := flock.New(filepath.Join(pool, "lock"))
	defer lock.Close()
	_, err := lock.TryLockContext(ctx, 10*time.Millisecond)
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	var entries []fs.DirEntry
	if err == nil {
		entries, err = os.ReadDir(pool)
	}
	given := slices.Concat(cachedAddresses(b.host.StateDir, "")...)
	for _, entry := range entries {
		path := filepath.Join(pool, entry.Name())
		// A reservation that is damaged names no owner, but a pod may still have its address.
		if _, notAddress := netip.ParseAddr(entry.Name()); notAddress == nil && !slices.Contains(given, entry.Name()) && !b.hasOwner(path) {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	if err != nil {
		b.host.Log.Warn("cannot free the addresses that no pod has", "error", err)
	}
}

// hasOwner reports whether a reservation names a pod that has an attachment's state.
func (b *bridge) hasOwner(reservation string) bool {
	_, err := os.Stat(filepath.Join(attachmentsDir(b.host.StateDir), string(ownerOf(reservation))+stateSuffix))
	return err == nil
}

// ownerOf is empty for a reservation that cannot be read.
func ownerOf(reservation string) types.UID {
	content, _ := os.ReadFile(reservation)
	owner, _, _ := strings.Cut(string(content), "\n")
	return types.UID(strings.TrimSpace(owner))
}

const (
	// BridgeName is the name of the bridge's link.
	BridgeName    = "vkubelet0"
	bridgeNetwork = "vkubelet-bridge"
	// bridgeCNIVersion is known to every release of the plugins that distributions ship.
	bridgeCNIVersion = "0.4.0"
)

type bridgePlugin struct {
	Type        string    `json:"type"`
	Bridge      string    `json:"bridge"`
	IsGateway   bool      `json:"isGateway"`
	HairpinMode bool      `json:"hairpinMode"`
	MTU         int       `json:"mtu"`
	IPAM        hostLocal `json:"ipam"`
	Args        ipamArgs  `json:"args,omitzero"`
}

// ipamArgs asks host-local for certain addresses.
type ipamArgs struct {
	CNI struct {
		IPs []netip.Addr `json:"ips"`
	} `json:"cni"`
}

type hostLocal struct {
	Type    string           `json:"type"`
	DataDir string           `json:"dataDir"`
	Ranges  [][]addressRange `json:"ranges"`
	Routes  []ipamRoute      `json:"routes"`
}

type addressRange struct {
	Subnet netip.Prefix `json:"subnet"`
}

type ipamRoute struct {
	Dst string `json:"dst"`
}

// bridgeConfig has only the plugins that the pod needs, since each costs a process.
// It leaves masquerading to one rule for the node: the plugin's takes several iptables runs a pod.
func bridgeConfig(cidrs []netip.Prefix, mtu int, dataDir string, args pluginArgs, wanted ...netip.Addr) (cniConfig, error) {
	ipam := hostLocal{Type: "host-local", DataDir: dataDir}
	for _, cidr := range cidrs {
		ipam.Ranges = append(ipam.Ranges, []addressRange{{cidr}})
		ipam.Routes = append(ipam.Routes, ipamRoute{familyOf(cidr).everywhere})
	}
	plugin := bridgePlugin{Type: "bridge", Bridge: BridgeName, IsGateway: true, HairpinMode: true, MTU: mtu, IPAM: ipam}
	plugin.Args.CNI.IPs = wanted
	first, err := json.Marshal(plugin)
	conf := cniConfig{CNIVersion: bridgeCNIVersion, Name: bridgeNetwork, Plugins: []json.RawMessage{first}}
	if len(args.Ports) > 0 {
		conf.Plugins = append(conf.Plugins, json.RawMessage(`{"type":"portmap","capabilities":{"portMappings":true}}`))
	}
	if args.Bandwidth != (bandwidth{}) {
		conf.Plugins = append(conf.Plugins, json.RawMessage(`{"type":"bandwidth","capabilities":{"bandwidth":true}}`))
	}
	return conf, err
}

// podAddresses is how many pods fit. Each takes an address of every range.
func podAddresses(cidrs []netip.Prefix) int {
	fewest := math.MaxInt32
	for _, cidr := range cidrs {
		taken := 2 // by the network and the gateway
		if cidr.Addr().Is4() {
			taken++ // by broadcast
		}
		fewest = min(fewest, 1<<min(cidr.Addr().BitLen()-cidr.Bits(), 30)-taken)
	}
	return fewest
}

// ParsePodCIDRs returns the Node's ranges, or says why a bridge cannot use them.
func ParsePodCIDRs(texts []string) ([]netip.Prefix, error) {
	if len(texts) == 0 {
		return nil, errors.New("the Node has no pod CIDR, which VKUBELET_POD_NETWORK=bridge needs: " +
			"run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr (kubeadm: --pod-network-cidr), " +
			`or give it an unused range: kubectl patch node NAME -p '{"spec":{"podCIDR":"10.244.9.0/24"}}'`)
	}
	var cidrs []netip.Prefix
	for _, text := range texts {
		cidr, err := netip.ParsePrefix(text)
		if err != nil {
			return nil, fmt.Errorf("the Node's pod CIDR is not valid: %w", err)
		}
		if cidr.Addr().BitLen()-cidr.Bits() < 2 {
			return nil, fmt.Errorf("the Node's pod CIDR %s is too small for a gateway and a pod", cidr)
		}
		cidrs = append(cidrs, cidr.Masked())
	}
	return cidrs, nil
}
