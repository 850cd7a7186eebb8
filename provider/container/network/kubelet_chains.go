//go:build linux

package network

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The kubelet's chains, which the agent shares with kube-proxy and with other agents.
const (
	// hintChain is empty. It tells add-ons whether the host uses nft or legacy iptables.
	hintChain = "KUBE-IPTABLES-HINT"
	// guardChain keeps pods and neighbours from the host's loopback, which route_localnet opens to them.
	guardChain = "KUBE-FIREWALL"
	guardRule  = "-A " + guardChain + ` ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "block incoming localnet connections"` +
		" -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"
)

// These empty chains tell a reset what it may remove. Unlike files, they are seen by
// every agent of the host, and go in the same flush or reboot as what they describe.
const (
	madeHint  = ChainPrefix + "MADE-HINT"
	madeGuard = ChainPrefix + "MADE-GUARD"
	// agentPrefix starts the name of one chain for each state folder.
	agentPrefix = ChainPrefix + "AGENT-"
)

func (n *Network) agentChain() string {
	sum := sha256.Sum256([]byte(n.host.StateDir))
	return fmt.Sprintf("%s%x", agentPrefix, sum[:6])
}

// ensureKubeletChains only adds, since other programs write to these chains too.
func (n *Network) ensureKubeletChains(ctx context.Context) error {
	if !ipv4().installed() {
		return nil
	}
	err := errors.Join(ensureGuard(ctx), ipv4().ensureHint(ctx, n.agentChain()))
	// Many hosts have no IPv6 firewall.
	_ = ipv6().ensureHint(ctx, n.agentChain())
	return err
}

func (f ipFamily) ensureHint(ctx context.Context, agentChain string) error {
	present, err := f.list(ctx, "mangle")
	if err != nil {
		return err
	}
	wanted := []string{"-N " + agentChain}
	if !slices.Contains(present, "-N "+hintChain) {
		wanted = append(wanted, "-N "+hintChain, "-N "+madeHint)
	}
	return f.apply(ctx, "mangle", slices.DeleteFunc(wanted, func(line string) bool { return slices.Contains(present, line) }))
}

func ensureGuard(ctx context.Context) error {
	f := ipv4()
	var script []string
	present, missing := f.list(ctx, "filter", guardChain)
	if missing != nil {
		// Unlike a declaration, -N never empties a chain that has appeared meanwhile.
		script = append(script, "-N "+guardChain, ":"+madeGuard+" - [0:0]")
	}
	if !slices.Contains(present, guardRule) {
		script = append(script, guardRule)
	}
	for _, parent := range []string{"INPUT", "OUTPUT"} {
		present, err := f.list(ctx, "filter", parent)
		if err != nil {
			return err
		}
		if !jumpsTo(present, guardChain) {
			script = append(script, "-I "+parent+" -j "+guardChain)
		}
	}
	return f.apply(ctx, "filter", script)
}

// releaseKubeletChains removes those that an agent made, unless something else now needs them.
func (n *Network) releaseKubeletChains(ctx context.Context) error {
	if !ipv4().installed() {
		return nil
	}
	var failures error
	for _, f := range []ipFamily{ipv4(), ipv6()} {
		// A host that cannot list the table has nothing in it.
		if mangle, unusable := f.list(ctx, "mangle"); unusable == nil {
			failures = errors.Join(failures, f.releaseKubeletChains(ctx, mangle, n.agentChain()))
		}
	}
	return errors.Join(failures, ctx.Err())
}

func (f ipFamily) releaseKubeletChains(ctx context.Context, mangle []string, agentChain string) error {
	if slices.ContainsFunc(mangle, func(line string) bool { return strings.HasPrefix(line, "-N "+agentPrefix) && line != "-N "+agentChain }) {
		return f.removeChains(ctx, "mangle", mangle, agentChain)
	}
	inUse := slices.Contains(mangle, "-N KUBE-PROXY-CANARY") || slices.Contains(mangle, "-N KUBE-KUBELET-CANARY")
	if f == ipv4() {
		if err := releaseGuard(ctx, inUse); err != nil {
			return err
		}
	}
	chains := []string{agentChain, madeHint}
	if !inUse && slices.Contains(mangle, "-N "+madeHint) {
		chains = append(chains, hintChain)
	}
	return f.removeChains(ctx, "mangle", mangle, chains...)
}

func releaseGuard(ctx context.Context, inUse bool) error {
	filter, err := ipv4().list(ctx, "filter")
	if err != nil || !slices.Contains(filter, "-N "+madeGuard) {
		return err
	}
	chains := []string{madeGuard}
	foreign := func(line string) bool { return strings.HasPrefix(line, "-A "+guardChain+" ") && line != guardRule }
	if !inUse && !slices.ContainsFunc(filter, foreign) && !routesLocalnet() {
		chains = append(chains, guardChain)
	}
	return ipv4().removeChains(ctx, "filter", filter, chains...)
}

// routesLocalnet reports whether any link, such as an add-on's bridge, is still open to the host's loopback.
func routesLocalnet() bool {
	settings, _ := filepath.Glob("/proc/sys/net/ipv4/conf/*/route_localnet")
	return slices.ContainsFunc(settings, func(path string) bool {
		value, _ := os.ReadFile(path)
		return string(value) == "1\n"
	})
}
