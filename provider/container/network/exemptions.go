//go:build linux

package network

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"
)

// peerMark ends each rule that exempts other nodes' pods from masquerading.
const peerMark = " -m comment --comment peers -j RETURN"

// peersFile holds the exempt ranges, so that the first rules of the next agent
// have them too. It exists from before the first route until after the last is gone.
func (b *bridge) peersFile() string { return filepath.Join(b.host.StateDir, "peers.json") }

// recallPeers can do without the file: the first Route writes it again.
func (b *bridge) recallPeers() {
	data, err := os.ReadFile(b.peersFile())
	if err != nil || json.Unmarshal(data, &b.peers) != nil || slices.Contains(b.peers, netip.Prefix{}) {
		b.peers = nil
	}
}

func (b *bridge) recordPeers() error {
	data, err := json.Marshal(b.peers)
	if old, _ := os.ReadFile(b.peersFile()); err != nil || bytes.Equal(old, data) {
		return err
	}
	return renameio.WriteFile(b.peersFile(), data, 0o600, renameio.WithTempDir(b.dataDir))
}

// doubtRules has the next call of exempt look at the firewall.
func (b *bridge) doubtRules() { b.peersExempt.Store(false) }

// exempt keeps the source address of what pods send to these ranges, and no others.
func (b *bridge) exempt(ctx context.Context, ranges []netip.Prefix) (err error) {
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
			b.doubtRules()
		}
	}()
	b.peers = ranges
	if err := b.recordPeers(); err != nil {
		// On a full disk, routes matter more than their record.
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
