//go:build linux

package network

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/vkubelet/vkubelet/provider"
)

// peer takes ranges and addresses in any order.
func peer(name string, fields ...string) provider.Peer {
	p := provider.Peer{Name: name}
	for _, field := range fields {
		if strings.Contains(field, "/") {
			p.PodCIDRs = append(p.PodCIDRs, netip.MustParsePrefix(field))
		} else {
			p.Addresses = append(p.Addresses, netip.MustParseAddr(field))
		}
	}
	return p
}

// neighbour is the dual-stack node with the given number on the uplink's subnet, where this host is 1.
func neighbour(number int) provider.Peer {
	return peer(fmt.Sprint("node-", number), strings.Fields(fmt.Sprintf("10.%[1]d.0.0/24 fd00:%[1]d::/64 192.0.2.%[1]d 2001:db8::%[1]d", number))...)
}

func among(peers ...provider.Peer) provider.Topology {
	return provider.Topology{Self: neighbour(1), Peers: peers}
}

func (r *rig) openRouter(t *testing.T) *Network {
	r.options.Routes = true
	return r.openBridge(t, texts(neighbour(1).PodCIDRs)...)
}

func apply(t *testing.T, n *Network, topology provider.Topology) provider.Routing {
	t.Helper()
	routing, err := n.Route(t.Context(), topology)
	must(t, err)
	return routing
}

// shownRoutes asks iproute2, and gives each route as "range>gateway".
func shownRoutes(t *testing.T, selector string) []string {
	var routes []string
	for line := range strings.Lines(command(t, "ip -o -4 route show "+selector) + command(t, "ip -o -6 route show "+selector)) {
		words := strings.Fields(line)
		for i, word := range words {
			if word == "via" {
				words[0] += ">" + words[i+1]
			}
		}
		routes = append(routes, words[0])
	}
	return routes
}

func ourRoutes(t *testing.T) []string { return shownRoutes(t, fmt.Sprint("proto ", routeProtocol)) }

func wantRoutes(t *testing.T, want ...string) {
	t.Helper()
	if diff := cmp.Diff(want, ourRoutes(t)); diff != "" {
		t.Errorf("our routes (-want +got):\n%s", diff)
	}
}

func awaitRoutes(t *testing.T, after string, want ...string) {
	t.Helper()
	eventually(t, func() bool { return slices.Equal(want, ourRoutes(t)) },
		func() string { return fmt.Sprintf("after %s our routes are %v, want %v", after, ourRoutes(t), want) })
}

func exemptions(t *testing.T) []string {
	var ranges []string
	for line := range strings.Lines(firewall(t)) {
		if strings.HasSuffix(line, peerMark+"\n") {
			ranges = append(ranges, strings.Fields(line)[3])
		}
	}
	return ranges
}

func wantExempt(t *testing.T, want ...string) {
	t.Helper()
	if diff := cmp.Diff(want, exemptions(t)); diff != "" {
		t.Errorf("exempt from masquerading (-want +got):\n%s", diff)
	}
}
