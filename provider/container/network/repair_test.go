//go:build linux

package network

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

const portmap = `{"type":"portmap","capabilities":{"portMappings":true}}`

func published() *v1.Pod {
	return withPorts("web", v1.ContainerPort{ContainerPort: 80, HostPort: 8080})
}

// allRules has no fixed order, which differs between a first set-up and a repair.
func allRules(t *testing.T) []string {
	rules := firewall(t) + command(t, "iptables -t mangle -S") + command(t, "ip6tables -t mangle -S")
	return slices.Sorted(strings.Lines(rules))
}

func flush(t *testing.T) {
	for _, f := range []ipFamily{ipv4(), ipv6()} {
		_, err := runProgram(context.Background(), "*nat\nCOMMIT\n*filter\nCOMMIT\n*mangle\nCOMMIT\n", f.iptables+"-restore", lockWait)
		must(t, err)
	}
}

// withEachBackEnd leaves an empty firewall.
func withEachBackEnd(t *testing.T, test func(*testing.T, *rig)) {
	for _, backEnd := range []string{"nft", "legacy"} {
		t.Run(backEnd, func(t *testing.T) {
			r := newRig(t)
			useIPTables(t, backEnd)
			flush(t)
			t.Cleanup(func() { flush(t) })
			test(t, r)
		})
	}
}

func TestAFlushIsRepaired(t *testing.T) {
	for _, network := range []string{"bridge", "add-on"} {
		t.Run(network, func(t *testing.T) {
			withEachBackEnd(t, func(t *testing.T, r *rig) {
				r.options.Bridge, r.cidrs = network == "bridge", []string{"10.1.0.0/24", "fd00:1::/64"}
				r.configure(t, "10.conflist", "10.1.0.0/24", "ptp", portmap)
				n := r.open(t)
				must(t, n.repair(t.Context()))
				netns, _ := attach(t, n, published())
				serve(t, netns)
				want := allRules(t)
				n.repairPeriod = 20 * time.Millisecond
				background(t, n.maintain)

				for _, line := range []string{"", "-t nat -F PREROUTING", "-t nat -F POSTROUTING", "-F INPUT"} {
					if line == "" {
						flush(t)
					} else {
						command(t, "iptables --wait "+line)
					}
					eventually(t, func() bool { return slices.Equal(want, allRules(t)) }, func() string { return line + cmp.Diff(want, allRules(t)) })
				}
				wantSeenAs(t, onHost, "127.0.0.1", "8080", "10.1.0.1")
			})
		})
	}
}

func TestAFlushIsRepairedBeforeTheNodeIsKnown(t *testing.T) {
	withEachBackEnd(t, func(t *testing.T, r *rig) {
		first := r.openBridge(t, "10.1.0.0/24", "fd00:1::/64")
		must(t, first.repair(t.Context()))
		attach(t, first, published())
		want := allRules(t)

		flush(t)
		must(t, r.openBridge(t).repair(t.Context()))
		if diff := cmp.Diff(want, allRules(t)); diff != "" {
			t.Error(diff)
		}

		flush(t)
		must(t, rigIn(t.TempDir()).openBridge(t).repair(t.Context()))
		if rules := firewall(t); strings.Contains(rules, masqueradeChain) {
			t.Errorf("an agent wrote the rules of another's bridge:\n%s", rules)
		}
	})
}

func TestAnUnchangedFirewallCostsNoProcess(t *testing.T) {
	withEachBackEnd(t, func(t *testing.T, r *rig) {
		n := r.openBridge(t, "10.1.0.0/24")
		attach(t, n, published())
		must(t, n.repair(t.Context()))
		r.spyOnIPTables(t, "echo >>calls")
		looks := make(chan struct{})
		n.repairPeriod = time.Millisecond
		n.host.PodCIDRs = func() []string {
			select {
			case looks <- struct{}{}:
			case <-t.Context().Done():
			}
			return r.cidrs
		}
		background(t, n.maintain)
		callsAfter := func(count int) int {
			for range count {
				<-looks
			}
			calls, _ := os.ReadFile(r.dir + "/calls")
			return len(calls)
		}
		if first, later := callsAfter(5), callsAfter(20); first == 0 || later != first {
			t.Errorf("iptables ran %d times at first, and %d times more", first, later-first)
		}
	})
}

func TestOnlyAPodWithHostPortsCallsForARepair(t *testing.T) {
	n := newRig(t).openBridge(t, "10.1.0.0/24")
	for _, pod := range []*v1.Pod{withPorts("plain"), published()} {
		attach(t, n, pod)
		if got, want := n.uncheckedPorts.Load(), pod.Name == "web"; got != want {
			t.Errorf("after the pod %s, a repair is due: %v", pod.Name, got)
		}
	}
}

// spyOnIPTables runs a script before each call.
func (r *rig) spyOnIPTables(t *testing.T, script string) {
	program, err := exec.LookPath("iptables")
	must(t, err)
	r.plugin(t, "iptables", fmt.Sprintf("%s\nexec %s \"$@\"", script, program))
	t.Setenv("PATH", r.options.BinDirs[0]+":"+os.Getenv("PATH"))
}

func TestAStuckRepairHoldsUpNoPod(t *testing.T) {
	r := newRig(t)
	n := r.openBridge(t, "10.1.0.0/24")
	attach(t, n, withPorts("first"))
	r.spyOnIPTables(t, "touch stuck; exec sleep 600")
	ended := make(chan error, 1)
	background(t, func(ctx context.Context) { ended <- n.bridge.repair(ctx) })
	r.awaitFile(t, "stuck")
	netns, _ := attach(t, n, withPorts("second"))
	must(t, n.Detach(t.Context(), "uid-second", netns))
	if len(ended) > 0 {
		t.Errorf("the pod waited for the repair: %v", <-ended)
	}
}

func TestPortmapsOwnTableIsRepairedOnce(t *testing.T) {
	r := newRig(t)
	if _, err := exec.LookPath("nft"); err != nil {
		t.Skip(err)
	}
	// It stands in for a release of portmap that has this back-end.
	r.plugin(t, "portmap", `[ "$CNI_COMMAND" = DEL ] && exit
nft "add table ip cni_hostport; add chain ip cni_hostport hostports; add rule ip cni_hostport hostports accept comment \"$CNI_CONTAINERID\""
echo '{"cniVersion":"0.4.0","ips":[{"version":"4","address":"10.3.0.2/24"}]}'`)
	r.configure(t, "10.conflist", "10.3.0.0/24", "ptp", `{"type":"portmap","backend":"nftables","capabilities":{"portMappings":true}}`)
	n := r.open(t)
	attach(t, n, published())
	command(t, "nft delete table ip cni_hostport")
	for range 2 {
		must(t, n.repairHostPorts(t.Context()))
	}
	if rules := command(t, "nft list table ip cni_hostport"); strings.Count(rules, "uid-web") != 1 {
		t.Errorf("got\n%s", rules)
	}
	command(t, "nft delete table ip cni_hostport")
}

func TestPodsCannotReachTheHostsLoopback(t *testing.T) {
	withEachBackEnd(t, func(t *testing.T, r *rig) {
		n := r.openBridge(t, "10.1.0.0/24")
		netns, _ := attach(t, n, published())
		private, err := net.Listen("tcp", "127.0.0.2:0")
		must(t, err)
		defer private.Close()
		in(t, netns, func() error { return os.WriteFile("/proc/sys/net/ipv4/conf/eth0/route_localnet", []byte("1"), 0o600) })
		command(t, "nsenter --net="+netns+" ip address del 127.0.0.1/8 dev lo")
		dial := func(timeout time.Duration) (err error) {
			in(t, netns, func() error {
				var conn net.Conn
				if conn, err = net.DialTimeout("tcp", private.Addr().String(), timeout); err == nil {
					conn.Close()
				}
				return nil
			})
			return err
		}
		must(t, dial(20*time.Second))

		must(t, n.repair(t.Context()))
		wantError(t, dial(200*time.Millisecond), "timeout")
		if counted := command(t, "iptables -v -S "+guardChain); strings.Contains(counted, "-c 0 0") {
			t.Errorf("the guard dropped nothing:\n%s", counted)
		}
		serve(t, netns)
		wantSeenAs(t, onHost, "127.0.0.1", "8080", "10.1.0.1")
	})
}

func TestResetKeepsTheKubeletsChainsOnlyForOthers(t *testing.T) {
	// kubeProxy words the rule as kube-proxy does.
	kubeProxy := func(t *testing.T) {
		must(t, ipv4().apply(t.Context(), "filter", []string{"-N " + guardChain, "-I INPUT -j " + guardChain, "-I OUTPUT -j " + guardChain,
			"-A " + guardChain + ` -m comment --comment "block incoming localnet connections" -d 127.0.0.0/8 ! -s 127.0.0.0/8` +
				" -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"}))
	}
	withEachBackEnd(t, func(t *testing.T, r *rig) {
		n, other := r.open(t), newRig(t).open(t)
		wantAfterReset := func(n *Network, guards, hints int) {
			t.Helper()
			must(t, n.Reset(t.Context()))
			rules := command(t, "iptables -S") + command(t, "iptables -t mangle -S")
			if strings.Count(rules, "localnet") != guards || strings.Count(rules, "-j "+guardChain) != 2*guards || strings.Count(rules, hintChain) != hints {
				t.Errorf("want %d guards and %d hints, got\n%s", guards, hints, rules)
			}
		}
		empty := allRules(t)
		must(t, n.repair(t.Context()))
		must(t, other.repair(t.Context()))
		wantAfterReset(n, 1, 1)
		wantAfterReset(other, 0, 0)
		if diff := cmp.Diff(empty, allRules(t)); diff != "" {
			t.Error(diff)
		}

		kubeProxy(t)
		must(t, n.repair(t.Context()))
		wantAfterReset(n, 1, 0)

		flush(t)
		must(t, n.repair(t.Context()))
		command(t, "iptables -t mangle -N KUBE-PROXY-CANARY")
		wantAfterReset(n, 1, 1)

		flush(t)
		must(t, n.repair(t.Context()))
		uplink(t, 1500)
		must(t, os.WriteFile("/proc/sys/net/ipv4/conf/uplink/route_localnet", []byte("1"), 0o600))
		wantAfterReset(n, 1, 0)
	})
}

func TestNoHostPortIsRestoredForAPodThatARebootEnded(t *testing.T) {
	r := newRig(t)
	n := r.openBridge(t, "10.1.0.0/24")
	netns, _ := attach(t, n, published())
	must(t, unix.Unmount(netns, 0))
	flush(t)
	must(t, n.repair(t.Context()))
	if rules := firewall(t); strings.Contains(rules, "8080") {
		t.Errorf("got\n%s", rules)
	}
}
