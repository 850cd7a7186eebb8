//go:build linux

package network

import (
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"testing"
)

// A write would be heard as drift, and so cause the next.
func TestRulesThatAreRightAreNotWrittenAgain(t *testing.T) {
	for _, backEnd := range []string{"nft", "legacy"} {
		t.Run(backEnd, func(t *testing.T) {
			r := newRig(t)
			useIPTables(t, backEnd)
			uplink(t, 1500)
			n := r.openBridge(t, "10.1.0.0/24", "fd00:1::/64")
			var peers []netip.Prefix
			for _, cidr := range []string{"10.2.0.0/24", "fd00:2::/64", "10.3.0.1/32", "fd00:0:0:3::/112", "2001:db8:0:0:1::/80"} {
				peers = append(peers, netip.MustParsePrefix(cidr))
			}
			must(t, n.bridge.repair(t.Context()))
			must(t, n.ExemptPeers(t.Context(), peers))
			for _, name := range []string{"iptables-restore", "ip6tables-restore"} {
				r.plugin(t, name, "echo a write >&2; exit 1")
			}
			t.Setenv("PATH", r.options.BinDirs[0]+":"+os.Getenv("PATH"))
			must(t, ensureRules(t.Context(), n.bridge.cidrs(), n.bridge.peers))
			wantError(t, ensureRules(t.Context(), n.bridge.cidrs(), nil), "a write")
		})
	}
}

func TestMergeKeepsExactlyTheSameAddresses(t *testing.T) {
	address := func(last int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, byte(last)}) }
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		var ranges []netip.Prefix
		for range random.IntN(20) {
			ranges = append(ranges, netip.PrefixFrom(address(random.IntN(64)), 28+random.IntN(5)).Masked())
		}
		merged := merge(ranges)
		for last := range 128 {
			holds := func(p netip.Prefix) bool { return p.Contains(address(last)) }
			if slices.ContainsFunc(ranges, holds) != slices.ContainsFunc(merged, holds) {
				t.Fatalf("%v became %v, which differs at %s", ranges, merged, address(last))
			}
		}
	}
}
