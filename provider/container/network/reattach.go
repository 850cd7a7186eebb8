//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// host-local gives no pod an address that is reserved, not even its owner. Releasing it first
// would let another pod take it, or a crash lose it. So a pod that is attached again, as after
// a reboot, asks for its addresses from an empty pool of its own, and the reservations stay.

// reattach returns nothing for a pod that does not have a reservation in each of the bridge's ranges.
func (n *Network) reattach(ctx context.Context, pod *v1.Pod, netns, path string) ([]string, error) {
	old := readStateAt(path, pod.UID)
	if old == nil || !n.options.Bridge || old.Config.Name != bridgeNetwork {
		return nil, nil
	}
	cidrs, err := ParsePodCIDRs(n.host.PodCIDRs())
	if err != nil {
		return nil, err
	}
	mtu, err := n.bridge.prepare(ctx, cidrs)
	if err != nil {
		return nil, err
	}
	reserved := n.bridge.reservedFor(pod.UID, cidrs)
	if reserved == nil {
		return nil, nil
	}
	pool := n.bridge.privatePool(pod.UID)
	defer os.RemoveAll(pool)
	if old.Config, err = bridgeConfig(cidrs, mtu, pool, old.Arguments); err != nil {
		return nil, err
	}
	lock, err := n.lockState(ctx, path)
	if err != nil {
		return nil, err
	}
	err = errors.Join(n.del(ctx, lock, old, netns), os.RemoveAll(pool))
	unlock(lock)
	if err != nil {
		return nil, fmt.Errorf("failed to tear down the pod's network, as recorded in %s: %w", path, err)
	}

	// The saved state names the real pool, from which Detach has to release the addresses.
	state := &attachmentState{UID: pod.UID, Netns: netns}
	if state.Arguments, err = pluginArgsOf(pod); err != nil {
		return nil, err
	}
	if state.Config, err = bridgeConfig(cidrs, mtu, n.bridge.dataDir, state.Arguments); err != nil {
		return nil, err
	}
	private, err := bridgeConfig(cidrs, mtu, pool, state.Arguments, reserved...)
	if err != nil {
		return nil, err
	}
	// What a failure leaves is undone by the next try, or by Detach.
	ips, err := n.add(ctx, state, private, path)
	if err != nil {
		return nil, fmt.Errorf("failed to set up network %q: %w", bridgeNetwork, err)
	}
	return ips, nil
}

// readStateAt returns nil for a state that is missing or damaged.
func readStateAt(path string, uid types.UID) *attachmentState {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	if state, err := readState(file, uid); err == nil {
		return state
	}
	return nil
}

func (b *bridge) privatePool(uid types.UID) string {
	return filepath.Join(b.dataDir, "reattaching-"+string(uid))
}

// reservedFor returns the pod's address in each range, or nil if it lacks one.
func (b *bridge) reservedFor(uid types.UID, cidrs []netip.Prefix) []netip.Addr {
	entries, _ := os.ReadDir(b.pool()) // Without them, the pod gets new addresses.
	var owned, reserved []netip.Addr
	for _, entry := range entries {
		if ip, err := netip.ParseAddr(entry.Name()); err == nil && ownerOf(filepath.Join(b.pool(), entry.Name())) == uid {
			owned = append(owned, ip)
		}
	}
	for _, cidr := range cidrs {
		i := slices.IndexFunc(owned, cidr.Contains)
		if i < 0 || owned[i] == gatewayOf(cidr).Addr() {
			return nil
		}
		reserved = append(reserved, owned[i])
	}
	return reserved
}

// syncReservations makes a pod's addresses outlast a power cut, which host-local does not.
func (b *bridge) syncReservations(ips []string) {
	for _, ip := range ips {
		file, err := os.Open(filepath.Join(b.pool(), ip))
		if err == nil {
			err = errors.Join(file.Sync(), file.Close())
		}
		if err != nil {
			b.host.Log.Warn("a pod's address may change at a power cut", "address", ip, "error", err)
		}
	}
}
