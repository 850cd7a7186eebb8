//go:build linux

package routes

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/network"
)

// mender makes a pass at each drift, as the agent does.
type mender struct {
	t *testing.T
	// step makes a step of the test one change, with no pass in its middle.
	step sync.Mutex
	last atomic.Pointer[provider.Routing]
}

func mendRoutes(t *testing.T, n Router) *mender {
	k, wake := &mender{t: t}, make(chan struct{}, 1)
	k.last.Store(&provider.Routing{Fault: "no pass yet"})
	background(t, func(ctx context.Context) {
		n.WatchRoutes(ctx, func() {
			select {
			case wake <- struct{}{}:
			default:
			}
		})
	})
	background(t, func(ctx context.Context) {
		for {
			select {
			case <-ctx.Done():
				return
			case <-wake:
				k.step.Lock()
				routing, _ := n.Route(ctx, among(neighbour(2)))
				k.last.Store(&routing)
				k.step.Unlock()
			}
		}
	})
	k.awaitFault("")
	return k
}

func (k *mender) run(program, lines string) {
	k.step.Lock()
	defer k.step.Unlock()
	for line := range strings.SplitSeq(lines, "; ") {
		command(k.t, program+" "+strings.ReplaceAll(line, "OURS", fmt.Sprint("proto ", routeProtocol)))
	}
}

// awaitFault takes the empty text for none.
func (k *mender) awaitFault(part string) {
	k.t.Helper()
	eventually(k.t, func() bool {
		fault := k.last.Load().Fault
		return strings.Contains(fault, part) && (fault == "") == (part == "")
	}, func() string { return fmt.Sprintf("the last pass gave %+v, want the fault %q", k.last.Load(), part) })
}

func TestDriftIsRepaired(t *testing.T) {
	r := newRig(t)
	uplink(t)
	k := mendRoutes(t, r.openRouter(t))
	change := func(lines string) { k.run("ip", lines) }
	want := []string{"10.2.0.0/24>192.0.2.2", "fd00:2::/64>2001:db8::2"}
	awaitRoutes(t, "the start", want...)
	for _, lines := range []string{
		"route del 10.2.0.0/24",
		"route del fd00:2::/64",
		"route change 10.2.0.0/24 via 192.0.2.9 OURS",
		"route change fd00:2::/64 via 2001:db8::9 OURS",
		"route append fd00:2::/64 via 2001:db8::9 OURS",
		"route replace 10.2.0.0/24 OURS nexthop via 192.0.2.8 nexthop via 192.0.2.9",
		"route replace blackhole 10.2.0.0/24 OURS",
		"route replace unreachable fd00:2::/64 OURS",
		"route add 10.2.0.0/24 via 192.0.2.2 metric 5 OURS",
		"route add 10.77.0.0/24 dev uplink OURS",
		"address del 192.0.2.1/24 dev uplink; address add 192.0.2.1/24 dev uplink",
	} {
		change(lines)
		awaitRoutes(t, lines, want...)
	}

	for _, forwarding := range []string{"/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv6/conf/all/forwarding"} {
		must(t, os.WriteFile(forwarding, []byte("0"), 0o600))
		eventually(t, func() bool { return command(t, "cat "+forwarding) == "1\n" }, func() string { return forwarding + " stays off" })
	}
	change("link set " + network.BridgeName + " down")
	eventually(t, func() bool { return slices.Contains(shownRoutes(t, "dev "+network.BridgeName), "10.1.0.0/24") },
		func() string { return "the bridge stays down" })

	// The second time there is no IPv6 address, whose loss would be announced.
	for range 2 {
		change("link set uplink down")
		k.awaitFault("192.0.2.1 is on no link")
		wantExempt(t, "10.2.0.0/24", "fd00:2::/64")
		change("link set uplink up")
		awaitRoutes(t, "the link came up", want[0])
	}
	change("address add 2001:db8::1/64 dev uplink nodad")
	awaitRoutes(t, "the address came back", want...)

	// The kernel leaves an IPv6 route on a link that has lost the gateway's subnet.
	change("link add moved up type bridge; address del 2001:db8::1/64 dev uplink; address add 2001:db8::1/64 dev moved nodad")
	t.Cleanup(func() { command(t, "ip link del moved") })
	shown := func() string { return command(t, "ip -6 route show fd00:2::/64") }
	eventually(t, func() bool { return strings.Contains(shown(), "dev moved") }, shown)
}

func TestAPulledCableIsAFault(t *testing.T) {
	r := newRig(t)
	router := uplink(t)
	k := mendRoutes(t, r.openRouter(t))
	for range 2 {
		k.run("nsenter --net="+router, "ip link set uplink down")
		k.awaitFault("192.0.2.1 is on no link")
		k.run("nsenter --net="+router, "ip link set uplink up")
		k.awaitFault("")
	}
}

func TestAFirewallsReloadIsRepaired(t *testing.T) {
	r := newRig(t)
	useIPTables(t, "nft")
	uplink(t)
	k := mendRoutes(t, r.openRouter(t))
	want := firewall(t)
	// The watch's first look may be what repairs the first.
	for _, program := range []string{"iptables", "ip6tables"} {
		k.run(program, "-t nat -I "+masqueradeChain+" -j MASQUERADE; -F; -X")
		eventually(t, func() bool { return firewall(t) == want }, func() string { return firewall(t) })
	}
}

func TestOnlyChangesToOurRulesAreHeard(t *testing.T) {
	r := newRig(t)
	useIPTables(t, "nft")
	attach(t, r.open(t, "10.1.0.0/24"), "web")
	changes := firewallChanges()
	for line, want := range map[string]bool{
		"-N OTHER": false,
		"-t nat -D POSTROUTING -j " + masqueradeChain: true,
		"-F " + forwardChain:                          true,
	} {
		socket, err := nl.Subscribe(changes.protocol, changes.groups...)
		must(t, err)
		defer socket.Close()
		command(t, "iptables "+line)
		messages, _, err := socket.Receive()
		must(t, err)
		if got := slices.ContainsFunc(messages, changes.matters); got != want {
			t.Errorf("iptables %s: heard is %t", line, got)
		}
	}
	command(t, "iptables -X OTHER")
}

func TestWatchSurvivesAnOverflow(t *testing.T) {
	n := newRig(t).open(t)
	uplink(t)
	const flood = 5000
	heard, resume := make(chan struct{}), make(chan struct{})
	var calls atomic.Int64
	background(t, func(ctx context.Context) {
		routeChanges().follow(ctx, n.Log, func() {
			if calls.Add(1) == 1 {
				close(heard)
				<-resume
			}
		})
	})
	<-heard
	for i := range flood {
		to := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 50, byte(i / 256), byte(i)}), 32)
		if err := netlink.RouteAdd(peerRoute{to: to, via: netip.MustParseAddr("192.0.2.2")}.route()); err != nil {
			t.Error(err)
			break
		}
	}
	close(resume)
	describe := func() string { return fmt.Sprint(calls.Load(), " calls") }
	eventually(t, func() bool { return calls.Load() > 1 }, describe)
	before := calls.Load()
	command(t, "ip route del 10.50.0.1")
	eventually(t, func() bool { return calls.Load() > before }, describe)
	if calls.Load() > flood {
		t.Errorf("the subscription did not overflow: %s", describe())
	}
}

func TestAPodsStartAndEndAskForNoPass(t *testing.T) {
	n := newRig(t).open(t, "10.1.0.0/24", "fd00:1::/64")
	attach(t, n, "first")
	socket, err := nl.Subscribe(routeChanges().protocol, routeChanges().groups...)
	must(t, err)
	defer socket.Close()
	netns, _ := attach(t, n, "second")
	must(t, n.Network.Detach(t.Context(), "uid-second", netns))
	command(t, "ip route add 10.99.0.0/24 dev "+network.BridgeName)
	for ignored := 0; ; {
		messages, _, err := socket.Receive()
		must(t, err)
		for _, message := range messages {
			if !affectsRoutes(message) {
				ignored++
				continue
			}
			if ignored == 0 || !bytes.Contains(message.Data, []byte{10, 99, 0, 0}) {
				t.Errorf("after %d others, a message of type %d came before the test's own route", ignored, message.Header.Type)
			}
			return
		}
	}
}
