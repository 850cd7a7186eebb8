//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

// repairDelay keeps the repair of the firewall rules out of the way of starting pods.
const repairDelay = 10 * time.Second

// bridge is what the pods of a generated network share: a link, firewall rules and an address pool.
type bridge struct {
	host    Host
	maxPods int
	// dataDir is host-local's. It exists from before the first change to the host until after the last is undone.
	dataDir string
	used    chan struct{}

	mu sync.Mutex
	// cidrs are those for which the host has been prepared.
	cidrs []netip.Prefix
	// peers are the ranges of other nodes' pods. peersExempt says that both the rules and peersFile have them.
	peers       []netip.Prefix
	peersExempt bool
}

func newBridge(host Host, maxPods int) *bridge {
	return &bridge{host: host, maxPods: maxPods, dataDir: filepath.Join(host.StateDir, "ipam"), used: make(chan struct{}, 1)}
}

// configFor prepares the host if need be, and returns the configuration for one pod.
func (b *bridge) configFor(ctx context.Context, args arguments) (config, error) {
	cidrs, err := parsePodCIDRs(b.host.PodCIDRs())
	if err != nil {
		return config{}, err
	}
	mtu, err := b.prepare(ctx, cidrs)
	if err != nil {
		return config{}, err
	}
	select {
	case b.used <- struct{}{}:
	default:
	}
	return bridgeConfig(cidrs, mtu, b.dataDir, args)
}

func (b *bridge) prepare(ctx context.Context, cidrs []netip.Prefix) (mtu int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if link, err := findLink(); err == nil && link != nil && slices.Equal(cidrs, b.cidrs) {
		return link.Attrs().MTU, nil
	}
	if err := os.MkdirAll(b.dataDir, 0o700); err != nil {
		return 0, err
	}
	if mtu, err = ensureLink(b.dataDir, cidrs); err != nil {
		return 0, fmt.Errorf("set up the bridge %s: %w", bridgeName, err)
	}
	if err := errors.Join(ensureRules(ctx, cidrs, b.peers), b.freeOwnerlessAddresses()); err != nil {
		return 0, err
	}
	if _, err := os.Stat("/proc/sys/net/bridge"); err != nil {
		b.host.Log.Warn("pods cannot reach Services or host ports served by pods of this node until the br_netfilter module is loaded")
	}
	if room := podAddresses(cidrs); room < b.maxPods {
		b.host.Log.Warn("VKUBELET_PODS is more than the Node's pod CIDR has addresses for; further pods will wait for one",
			"pods", b.maxPods, "addresses", room)
	}
	b.cidrs = cidrs
	return mtu, nil
}

// keepReachable restores the way from the uplink to the pods, which the plugins do only when a pod starts.
func (b *bridge) keepReachable(cidrs []netip.Prefix, addresses []hostAddress) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, cidr := range cidrs {
		if !slices.ContainsFunc(addresses, func(a hostAddress) bool { return a.Prefix == gatewayOf(cidr) && a.link == bridgeName && a.up }) {
			if _, err := ensureLink(b.dataDir, cidrs); err != nil {
				return fmt.Errorf("set up the bridge %s: %w", bridgeName, err)
			}
		}
		path := familyOf(cidr).forwarding
		// Even a write that changes nothing has effects in IPv6.
		if value, _ := os.ReadFile(path); string(value) == "1\n" {
			continue
		}
		if err := os.WriteFile(path, []byte("1"), 0o600); err != nil {
			return fmt.Errorf("turn on %s forwarding: %w", familyName(cidr.Addr()), err)
		}
	}
	return nil
}

// maintain prepares the host ahead of the first pod. After pods have started it
// checks the rules, in case a firewall's reload has dropped them.
func (b *bridge) maintain(ctx context.Context) {
	var err error
	if cidrs, none := parsePodCIDRs(b.host.PodCIDRs()); none == nil {
		_, err = b.prepare(ctx, cidrs)
	}
	var due <-chan time.Time
	for ctx.Err() == nil {
		if err != nil {
			b.host.Log.Warn("cannot prepare the pod network", "error", err)
			err = nil
		}
		select {
		case <-ctx.Done():
		case <-b.used:
			due = time.After(repairDelay)
		case <-due:
			b.mu.Lock()
			err = ensureRules(ctx, b.cidrs, b.peers)
			b.mu.Unlock()
		}
	}
}

// freeOwnerlessAddresses removes the empty files that host-local leaves when it is
// killed, or the power fails, between reserving an address and naming its owner.
func (b *bridge) freeOwnerlessAddresses() error {
	pool := filepath.Join(b.dataDir, bridgeNetwork)
	lock := flock.New(filepath.Join(pool, "lock"))
	if err := lock.Lock(); err != nil {
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	}
	defer lock.Close()
	entries, err := os.ReadDir(pool)
	for _, entry := range entries {
		_, notAddress := netip.ParseAddr(entry.Name())
		if info, gone := entry.Info(); notAddress == nil && gone == nil && info.Size() == 0 {
			err = errors.Join(err, os.Remove(filepath.Join(pool, entry.Name())))
		}
	}
	return err
}

func (b *bridge) remove(ctx context.Context) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.cidrs = nil
	if _, err := os.Stat(b.dataDir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	link, err := findLink()
	if err != nil {
		return err
	}
	if otherOwner(link, b.dataDir) == "" {
		if err := errors.Join(removeRules(ctx), removeLink(link)); err != nil {
			return fmt.Errorf("remove the bridge %s: %w", bridgeName, err)
		}
	}
	return os.RemoveAll(b.dataDir)
}
