//go:build linux

package network

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
)

// This file has what the bridge needs when package routes connects it to other nodes' pods.

// peerMark ends each rule that exempts other nodes' pods from masquerading.
const peerMark = " -m comment --comment peers -j RETURN"

// peersFile holds the exempt ranges, so that the first rules of the next agent
// have them too. It exists from before the first route until after the last is gone.
func (b *bridge) peersFile() string { return filepath.Join(b.host.StateDir, "peers.json") }

// loadPeers ignores a missing or damaged file, as the first ExemptPeers writes it again.
func (b *bridge) loadPeers() {
	data, err := os.ReadFile(b.peersFile())
	if err != nil || json.Unmarshal(data, &b.peers) != nil || slices.Contains(b.peers, netip.Prefix{}) {
		b.peers = nil
	}
}

func (b *bridge) savePeers() error {
	data, err := json.Marshal(b.peers)
	if old, _ := os.ReadFile(b.peersFile()); err != nil || bytes.Equal(old, data) {
		return err
	}
	return renameio.WriteFile(b.peersFile(), data, 0o600, renameio.WithTempDir(b.dataDir))
}

// KeepReachable sets up the bridge for the Node's pod CIDRs, and restores the way to it from the
// uplink, which the plugins do only when a pod starts. It fails if another agent owns the bridge.
func (n *Network) KeepReachable(ctx context.Context, cidrs []netip.Prefix) error {
	b := n.bridge
	if _, err := b.prepare(ctx, cidrs); err != nil {
		return err
	}
	if err := b.changing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer b.changing.Release(1)
	if !isGatewayOf(cidrs) {
		if _, err := ensureLink(b.dataDir, cidrs); err != nil {
			return fmt.Errorf("set up the bridge %s: %w", BridgeName, err)
		}
	}
	for _, cidr := range cidrs {
		f := familyOf(cidr)
		// Even a write that changes nothing has effects in IPv6.
		if value, _ := os.ReadFile(f.forwarding); string(value) == "1\n" {
			continue
		}
		if err := os.WriteFile(f.forwarding, []byte("1"), 0o600); err != nil {
			return fmt.Errorf("turn on %s forwarding: %w", f.name, err)
		}
	}
	return nil
}

// RecheckRules makes the next ExemptPeers read the firewall, even if its ranges are the same.
func (n *Network) RecheckRules() { n.bridge.peersExempt.Store(false) }

// ExemptPeers keeps the source address of what pods send to these ranges, and masquerades the rest.
func (n *Network) ExemptPeers(ctx context.Context, ranges []netip.Prefix) (err error) {
	b := n.bridge
	ranges = merge(ranges)
	if err := b.changing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer b.changing.Release(1)
	if b.peersExempt.Swap(true) && slices.Equal(ranges, b.peers) {
		return nil
	}
	defer func() {
		if err != nil {
			n.RecheckRules()
		}
	}()
	b.peers = ranges
	if err := b.savePeers(); err != nil {
		// On a full disk, routes matter more than this file.
		if _, none := os.Stat(b.peersFile()); none != nil {
			return err
		}
		b.host.Log.Warn("cannot record the pod CIDRs of other nodes", "error", err)
	}
	if err := ensureRules(ctx, b.cidrs(), ranges); err != nil {
		return fmt.Errorf("write the pod network's firewall rules: %w", err)
	}
	return nil
}

// ForgetPeers calls removeRoutes and undoes ExemptPeers. It changes nothing on the host
// if this state folder never had peers, or if another agent owns the bridge.
func (n *Network) ForgetPeers(ctx context.Context, removeRoutes func() error) error {
	b := n.bridge
	if err := b.changing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer b.changing.Release(1)
	if _, err := os.Stat(b.peersFile()); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	link, err := findLink()
	if err != nil {
		return err
	}
	if otherOwner(link, b.dataDir) == "" {
		if err := cmp.Or(removeRoutes(), removeExemptions(ctx)); err != nil {
			return fmt.Errorf("remove the routes to other nodes' pods: %w", err)
		}
	}
	b.peers = nil
	n.RecheckRules()
	return os.Remove(b.peersFile())
}

// removeExemptions needs no pod CIDR, as the host may have left the bridge network.
func removeExemptions(ctx context.Context) error {
	for _, f := range []ipFamily{ipv4(), ipv6()} {
		// A host that cannot list the chain does not have it.
		present, _ := f.list(ctx, "nat", masqueradeChain)
		var deletions []string
		for _, line := range present {
			if rule, ok := strings.CutPrefix(line, "-A "); ok && strings.HasSuffix(rule, peerMark) {
				deletions = append(deletions, "-D "+rule)
			}
		}
		if err := f.apply(ctx, "nat", deletions); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// merge returns the fewest ranges that hold the same addresses. Nodes get
// theirs in sequence, so hundreds of them take a handful of rules.
func merge(ranges []netip.Prefix) []netip.Prefix {
	sorted := slices.SortedFunc(slices.Values(ranges), netip.Prefix.Compare)
	var merged []netip.Prefix
	for _, next := range sorted {
		if len(merged) > 0 && merged[len(merged)-1].Overlaps(next) {
			continue
		}
		for len(merged) > 0 {
			last := merged[len(merged)-1]
			both, err := last.Addr().Prefix(last.Bits() - 1)
			if err != nil || last.Bits() != next.Bits() || !both.Contains(next.Addr()) {
				break
			}
			merged, next = merged[:len(merged)-1], both
		}
		merged = append(merged, next)
	}
	return merged
}
