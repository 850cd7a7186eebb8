//go:build linux

package network

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// ChainPrefix begins the name of each firewall chain of the agent's own.
	ChainPrefix     = "VKUBELET-"
	masqueradeChain = ChainPrefix + "POSTROUTING"
	forwardChain    = ChainPrefix + "FORWARD"

	lockWait = "--wait=10"
	// firewallTimeout is for one call of iptables, with its wait for the lock.
	firewallTimeout = 20 * time.Second
)

// ipFamily is IPv4 or IPv6.
type ipFamily struct {
	number                                     int
	name, iptables, nft, everywhere, multicast string
	// forwarding is the file that turns it on.
	forwarding string
}

func ipv4() ipFamily {
	return ipFamily{unix.AF_INET, "IPv4", "iptables", "ip", "0.0.0.0/0", "224.0.0.0/4", "/proc/sys/net/ipv4/ip_forward"}
}

func ipv6() ipFamily {
	return ipFamily{unix.AF_INET6, "IPv6", "ip6tables", "ip6", "::/0", "ff00::/8", "/proc/sys/net/ipv6/conf/all/forwarding"}
}

func familyOf(cidr netip.Prefix) ipFamily { return familyOfAddress(cidr.Addr()) }

func familyOfAddress(ip netip.Addr) ipFamily {
	if ip.Is4() {
		return ipv4()
	}
	return ipv6()
}

// installed is false on a host whose network add-on does without iptables.
func (f ipFamily) installed() bool {
	_, err := exec.LookPath(f.iptables)
	return err == nil
}

// ensureRules masquerades what leaves the pods' ranges for anywhere but those of peers,
// and lets their traffic through a FORWARD chain whose policy is DROP, as Docker makes it.
func ensureRules(ctx context.Context, cidrs, peers []netip.Prefix) error {
	for _, cidr := range cidrs {
		f := familyOf(cidr)
		rules := []string{"! -s " + cidr.String() + " -j RETURN", "-d " + cidr.String() + " -j RETURN", "-d " + f.multicast + " -j RETURN"}
		for _, peer := range peers {
			if familyOf(peer) == f {
				rules = append(rules, "-d "+peer.String()+peerMark)
			}
		}
		err := f.ensureChain(ctx, "nat", "POSTROUTING", masqueradeChain, append(rules, "-j MASQUERADE")...)
		if err != nil {
			return err
		}
		err = f.ensureChain(ctx, "filter", "FORWARD", forwardChain, "-i "+BridgeName+" -j ACCEPT", "-o "+BridgeName+" -j ACCEPT")
		if err != nil {
			return err
		}
	}
	return nil
}

// ensureChain replaces the chain's rules atomically. The jump to it comes last
// in its parent, so that the rules of the host, kube-proxy and network policies win.
// Rules must be worded as iptables lists them: a needless write would be announced as a change, and cause the next.
func (f ipFamily) ensureChain(ctx context.Context, table, parent, chain string, rules ...string) error {
	present, err := f.list(ctx, table, parent)
	if err != nil {
		return err
	}
	var script []string
	for _, rule := range rules {
		script = append(script, "-A "+chain+" "+rule)
	}
	if jump := "-A " + parent + " -j " + chain; !slices.Contains(present, jump) {
		script = append(script, jump)
	} else if listed, err := f.list(ctx, table, chain); err == nil && slices.Equal(listed[1:], script) {
		return nil
	}
	return f.apply(ctx, table, slices.Insert(script, 0, ":"+chain+" - [0:0]"))
}

func removeRules(ctx context.Context) error {
	err := ipv4().removeRules(ctx)
	// A host that cannot list IPv6 rules has none.
	if _, unusable := ipv6().list(ctx, "nat"); unusable == nil {
		err = errors.Join(err, ipv6().removeRules(ctx))
	}
	return err
}

func (f ipFamily) removeRules(ctx context.Context) error {
	for _, table := range []string{"nat", "filter"} {
		present, err := f.list(ctx, table)
		if err != nil {
			return err
		}
		chains := []string{masqueradeChain, forwardChain}
		// portmap never removes its shared chains, and makes them again when it needs them.
		if !slices.ContainsFunc(present, func(line string) bool { return strings.HasPrefix(line, "-A "+portmapChain+" ") }) {
			chains = append(chains, portmapChain, portmapMarkChain, portmapMasqChain)
		}
		if err := f.removeChains(ctx, table, present, chains...); err != nil {
			return err
		}
	}
	return nil
}

// removeChains removes those of the chains that the table's listing has, and the jumps to them.
func (f ipFamily) removeChains(ctx context.Context, table string, present []string, chains ...string) error {
	var jumps, deletions []string
	for _, chain := range chains {
		for _, line := range present {
			if rule, ok := strings.CutPrefix(line, "-A "); ok && strings.HasSuffix(rule, " -j "+chain) {
				jumps = append(jumps, "-D "+rule)
			} else if line == "-N "+chain {
				deletions = append(deletions, "-F "+chain, "-X "+chain)
			}
		}
	}
	return f.apply(ctx, table, append(jumps, deletions...))
}

func jumpsTo(rules []string, chain string) bool {
	return slices.ContainsFunc(rules, func(rule string) bool { return strings.HasSuffix(rule, " -j "+chain) })
}

// list returns the table's chains and rules, or one chain's, as the commands that would make them.
func (f ipFamily) list(ctx context.Context, table string, chain ...string) ([]string, error) {
	out, err := runProgram(ctx, "", f.iptables, append([]string{lockWait, "-t", table, "-S"}, chain...)...)
	return strings.Split(strings.TrimSpace(out), "\n"), err
}

func (f ipFamily) apply(ctx context.Context, table string, script []string) error {
	if len(script) == 0 {
		return nil
	}
	_, err := runProgram(ctx, "*"+table+"\n"+strings.Join(script, "\n")+"\nCOMMIT\n", f.iptables+"-restore", lockWait, "--noflush")
	return err
}

func runProgram(ctx context.Context, stdin, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, firewallTimeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.WaitDelay = time.Second
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w: %s", program, strings.Join(args, " "), cmp.Or(ctx.Err(), err), bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}
