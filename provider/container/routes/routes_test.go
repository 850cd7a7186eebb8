//go:build linux

package routes

import (
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/network"
)

func TestPodsOfPeersSeeEachOthersAddresses(t *testing.T) {
	for _, backEnd := range []string{"nft", "legacy"} {
		t.Run(backEnd, func(t *testing.T) {
			r := newRig(t)
			useIPTables(t, backEnd)
			other := uplink(t)
			for _, program := range []string{"iptables", "ip6tables"} {
				command(t, program+" -P FORWARD DROP")
				t.Cleanup(func() { command(t, program+" -P FORWARD ACCEPT") })
			}
			before := firewall(t)
			n := r.openRouter(t)
			apply(t, n, among(neighbour(2)))
			pod, ips := attach(t, n, "web")
			serve(t, pod)
			serve(t, other)
			for i, at := range []struct{ node, otherNode, otherPod, ours string }{
				{"192.0.2.1", "192.0.2.2", "10.2.0.7", "10.1.0.0/24"}, {"2001:db8::1", "2001:db8::2", "fd00:2::7", "fd00:1::/64"},
			} {
				// One address of the other host stands for its pod.
				in(t, other, func() error {
					link, err := netlink.LinkByName("uplink")
					must(t, err)
					ip := netip.MustParseAddr(at.otherPod)
					must(t, netlink.AddrAdd(link, &netlink.Addr{IPNet: netlink.NewIPNet(ip.AsSlice()), Flags: unix.IFA_F_NODAD}))
					back := peerRoute{to: netip.MustParsePrefix(at.ours), via: netip.MustParseAddr(at.node)}.route()
					back.Src = ip.AsSlice()
					return netlink.RouteAdd(back)
				})
				wantSeenAs(t, pod, at.otherPod, ips[i])
				wantSeenAs(t, other, ips[i], at.otherPod)
				wantSeenAs(t, pod, at.otherNode, at.node)
			}

			must(t, n.Withdraw(t.Context()))
			wantExempt(t)
			wantSeenAs(t, pod, "10.2.0.7", "192.0.2.1")
			apply(t, n, among(neighbour(2)))
			reset(t, n)
			wantRoutes(t)
			if diff := cmp.Diff(before, firewall(t)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestRoutesFollowNodesAndOutliveTheAgent(t *testing.T) {
	r := newRig(t)
	uplink(t)
	n := r.openRouter(t)
	topology := among(neighbour(2), neighbour(3))
	if seen, err := Inspect(topology); err != nil || len(seen.Missing) != 4 || len(ourRoutes(t)) > 0 {
		t.Errorf("a look before the first pass gave %+v, %v", seen, err)
	}
	if diff := cmp.Diff(provider.Routing{Routed: 4}, apply(t, n, topology)); diff != "" {
		t.Error(diff)
	}
	wantRoutes(t, "10.2.0.0/24>192.0.2.2", "10.3.0.0/24>192.0.2.3", "fd00:2::/64>2001:db8::2", "fd00:3::/64>2001:db8::3")
	if plan, err := planRoutes(topology); err != nil || plan.Routed != 4 || len(plan.add)+len(plan.drop) > 0 {
		t.Errorf("a second pass would add %v and drop %v: %v", plan.add, plan.drop, err)
	}

	// The next agent starts a pod before it knows the peers.
	n = r.openRouter(t)
	attach(t, n, "early")
	wantExempt(t, "10.2.0.0/24", "10.3.0.0/24", "fd00:2::/64", "fd00:3::/64")
	// Its own Node has been deleted, and has yet to get ranges again.
	apply(t, n, provider.Topology{})
	wantRoutes(t, "10.2.0.0/24>192.0.2.2", "10.3.0.0/24>192.0.2.3", "fd00:2::/64>2001:db8::2", "fd00:3::/64>2001:db8::3")

	apply(t, n, among(peer("node-2", "10.2.0.0/24", "fd00:22::/64", "2001:db8::2", "192.0.2.22")))
	wantRoutes(t, "10.2.0.0/24>192.0.2.22", "fd00:22::/64>2001:db8::2")
	wantExempt(t, "10.2.0.0/24", "fd00:22::/64")
	apply(t, n, among())
	wantRoutes(t)
	wantExempt(t)
}

func TestTurningTheGateOffRemovesOnlyItsOwnRoutes(t *testing.T) {
	for _, bridge := range []bool{true, false} {
		t.Run(fmt.Sprint("bridge=", bridge), func(t *testing.T) {
			r, second := newRig(t), newRig(t)
			uplink(t)
			command(t, "ip route add 10.9.0.0/24 via 192.0.2.9")
			apply(t, r.openRouter(t), among(neighbour(2)))

			// Another agent of this host, even one that once had routes, leaves them.
			must(t, os.WriteFile(second.dir+"/peers.json", []byte("[]"), 0o600))
			other := second.open(t, "10.5.0.0/24")
			other.WithdrawUntilDone(t.Context())
			_, err := other.Route(t.Context(), among())
			wantError(t, err, r.dir)
			reset(t, other)
			wantRoutes(t, "10.2.0.0/24>192.0.2.2", "fd00:2::/64>2001:db8::2")
			wantExempt(t, "10.2.0.0/24", "fd00:2::/64")

			r.options.Routes, r.options.Bridge = false, network.BridgeChoice(bridge)
			background(t, r.openRouter(t).WithdrawUntilDone)
			awaitRoutes(t, "the gate went off")
			eventually(t, func() bool { return len(exemptions(t)) == 0 }, func() string { return firewall(t) })
			if left := shownRoutes(t, "proto boot"); !slices.Contains(left, "10.9.0.0/24>192.0.2.9") {
				t.Errorf("the foreign route is not among %v", left)
			}
		})
	}
}

func TestForeignRoutesAreLeftAlone(t *testing.T) {
	r := newRig(t)
	uplink(t)
	n := r.openRouter(t)
	apply(t, n, among(neighbour(5), neighbour(6)))
	for _, line := range []string{
		"add 10.2.0.0/24 via 192.0.2.2", "add fd00:2::/64 via 2001:db8::2",
		"add 10.3.0.0/24 via 192.0.2.99 metric 50", "add fd00:3::/64 dev uplink",
		"append 10.5.0.0/24 via 192.0.2.99", "append fd00:5::/64 via 2001:db8::99",
		"replace 10.6.0.0/24 via 192.0.2.99", "replace fd00:6::/64 via 2001:db8::99",
	} {
		command(t, "ip route "+line)
	}
	want := []string{
		"default>192.0.2.2", "10.2.0.0/24>192.0.2.2", "10.3.0.0/24>192.0.2.99", "10.5.0.0/24>192.0.2.99", "10.6.0.0/24>192.0.2.99",
		"fd00:2::/64>2001:db8::2", "fd00:3::/64", "fd00:5::/64>2001:db8::99", "fd00:6::/64>2001:db8::99",
	}
	routing := apply(t, n, among(neighbour(2), neighbour(3), neighbour(5), neighbour(6)))
	if routing.Routed != 2 || len(routing.Unrouted) != 6 || routing.Fault != "" ||
		routing.Unrouted[0].String() != "10.3.0.0/24 of node node-3: the host has another route to it through 192.0.2.99, which is left alone" {
		t.Errorf("got %+v", routing)
	}
	wantRoutes(t)
	apply(t, n, among())
	reset(t, n)
	if diff := cmp.Diff(want, shownRoutes(t, "proto boot")); diff != "" {
		t.Error(diff)
	}
}

func TestOddPeersGetNoRouteAndHarmNoOther(t *testing.T) {
	r := newRig(t)
	uplink(t)
	command(t, "ip address add 172.20.0.1/16 dev uplink")
	command(t, "ip route add 172.30.0.0/16 via 172.29.0.1 dev uplink onlink")
	n := r.openRouter(t)
	for _, c := range []struct {
		fields, cause string
		exempt        bool
	}{
		{"0.0.0.0/0 192.0.2.9", "too wide", false},
		{"128.0.0.0/2 192.0.2.9", "too wide", false},
		{"::/0 2001:db8::9", "too wide", false},
		{"fe80::/64 2001:db8::9", "too special", false},
		{"127.0.0.0/24 192.0.2.9", "too special", false},
		{"10.0.0.0/8 192.0.2.9", "overlaps this node's pod CIDR 10.1.0.0/24", false},
		{"fd00:1::/80 2001:db8::9", "overlaps this node's pod CIDR fd00:1::/64", false},
		{"192.0.2.0/31 192.0.2.9", "covers 192.0.2.1, this node's address", false},
		{"172.29.0.0/24 192.0.2.9", "covers 172.29.0.1, a gateway", false},
		{"198.51.100.0/24 192.0.2.9", "covers 198.51.100.1, the API server", false},
		{"192.0.2.8/30 192.0.2.9", "covers 192.0.2.9, the address of node odd", false},
		{"172.20.5.0/24 192.0.2.9", "overlaps 172.20.0.0/16, the subnet of uplink", false},
		{"10.2.0.0/24 192.0.2.9", "overlaps 10.2.0.0/24 of the older node node-2", true},
		{"10.2.0.128/25 192.0.2.9", "overlaps 10.2.0.0/24 of the older node node-2", true},
		{"10.9.0.0/24 192.0.2.1", "this host's own", true},
		{"10.9.0.0/24 172.20.0.1", "this host's own", true},
		{"10.9.0.0/24 10.1.0.9", "not that of another machine", true},
		{"10.9.0.0/24 127.0.0.2", "not that of another machine", true},
		{"10.9.0.0/24 10.2.0.9", "on no subnet of this host", true},
		{"10.9.0.0/24 192.0.2.255", "the kernel refuses", true},
		{"fd00:9::/64 2001:db9::9", "on no subnet of this host", true},
		{"fd00:9::/64 192.0.2.9", "no IPv6 InternalIP", true},
	} {
		t.Run(c.fields, func(t *testing.T) {
			odd := peer("odd", strings.Fields(c.fields)...)
			topology := among(neighbour(2), odd)
			topology.APIServer = []netip.Addr{netip.MustParseAddr("198.51.100.1")}
			routing := apply(t, n, topology)
			if routing.Fault != "" || routing.Routed != 2 || len(routing.Unrouted) != 1 || !strings.Contains(routing.Unrouted[0].Cause, c.cause) {
				t.Errorf("got %+v, want the cause %q", routing, c.cause)
			}
			wantRoutes(t, "10.2.0.0/24>192.0.2.2", "fd00:2::/64>2001:db8::2")
			if exempt := slices.ContainsFunc(exemptions(t), func(cidr string) bool {
				p := netip.MustParsePrefix(cidr)
				return p.Bits() <= odd.PodCIDRs[0].Bits() && p.Overlaps(odd.PodCIDRs[0])
			}); exempt != c.exempt {
				t.Errorf("exempt: %v", exemptions(t))
			}
		})
	}
}

func TestPodCIDRsMayBeCutOutOfTheHostsSubnet(t *testing.T) {
	r := newRig(t)
	uplink(t)
	command(t, "ip address add 10.0.0.1/8 dev uplink")
	apply(t, r.openRouter(t), among(peer("near", "10.2.0.0/24", "10.0.0.2"), peer("greedy", "10.0.0.0/31", "10.0.0.3")))
	wantRoutes(t, "10.2.0.0/24>10.0.0.2")
}

func TestFaultNamesTheCauseAndTheFix(t *testing.T) {
	r := newRig(t)
	uplink(t)
	n := r.openRouter(t)
	for fields, want := range map[string]string{
		"192.0.2.1":                                     "--allocate-node-cidrs",
		"10.1.0.0/24 fd00:1::/64 192.0.2.1":             "no IPv6 address for other nodes to route it through: set VKUBELET_NODE_IP and VKUBELET_NODE_SECOND_IP",
		"10.1.0.0/24 fd00:1::/64 192.0.2.1 2001:db8::7": "2001:db8::7 is on no link of this host that is up: bring it back, or correct VKUBELET_NODE_SECOND_IP",
		"10.1.0.0/24 127.0.0.1":                         "address 127.0.0.1: set VKUBELET_NODE_IP",
	} {
		topology := provider.Topology{Self: peer("self", strings.Fields(fields)...), Peers: []provider.Peer{neighbour(2)}}
		if got := apply(t, n, topology).Fault; !strings.Contains(got, want) {
			t.Errorf("with %s the fault is %q, want %q", fields, got, want)
		}
	}
	single := provider.Topology{Self: peer("self", "10.1.0.0/24", "192.0.2.1"), Peers: []provider.Peer{neighbour(2)}}
	if diff := cmp.Diff(provider.Routing{Routed: 1}, apply(t, n, single)); diff != "" {
		t.Errorf("a node with IPv4 alone: %s", diff)
	}

	command(t, "ip route del 10.2.0.0/24")
	refused := make(chan error)
	go func() {
		runtime.LockOSThread() // the thread ends with the goroutine
		err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0])
		if err == nil {
			_, err = n.Route(t.Context(), single)
		}
		refused <- err
	}()
	wantError(t, <-refused, "the kernel refuses the route to 10.2.0.0/24", "CAP_NET_ADMIN")
}

func TestOfTwoNodesWithOneRangeTheYoungerIsAtFault(t *testing.T) {
	r := newRig(t)
	uplink(t)
	n := r.openRouter(t)
	// No node routes a range as wide as the first, so it takes nothing away.
	topology := among(peer("greedy", "10.0.0.0/8", "192.0.2.8"), peer("twin", "10.1.0.0/24", "192.0.2.9"))
	for older, want := range []bool{false, false, true} {
		topology.SelfIndex = older
		if fault := apply(t, n, topology).Fault; (fault != "") != want || want && !strings.Contains(fault, "node twin") {
			t.Errorf("with %d older peers the fault is %q", older, fault)
		}
	}
}

func TestHundredsOfPeersTakeFewRules(t *testing.T) {
	r := newRig(t)
	uplink(t)
	topology := among()
	for i := range 512 {
		topology.Peers = append(topology.Peers, peer(fmt.Sprint(i), fmt.Sprintf("10.%d.%d.0/24", 2+i/256, i%256), fmt.Sprint("192.0.2.", 2+i%200)))
	}
	if routing := apply(t, r.openRouter(t), topology); routing.Routed != 512 || len(ourRoutes(t)) != 512 {
		t.Errorf("got %+v and %d routes", routing, len(ourRoutes(t)))
	}
	wantExempt(t, "10.2.0.0/15")
}
