package hosts

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

// family is an index into a dual-stack list, such as a pod's addresses or a Node's pod CIDRs.
type family int

const (
	ipv4 family = iota
	ipv6
)

func families() []family { return []family{ipv4, ipv6} }

func (f family) flag() string { return [...]string{"-4", "-6"}[f] }

// address is the one with that number on the subnet. The machine has the first.
func (f family) address(number int) netip.Prefix {
	return netip.MustParsePrefix(fmt.Sprintf([...]string{"198.51.100.%d/24", "2001:db8::%d/64"}[f], number))
}

// station is a network namespace with a link to the subnet.
type station struct {
	t      *testing.T
	netns  string
	number int
}

// plugIn adds a station until the test ends. Its default routes lead nowhere.
func plugIn(t *testing.T, number int) *station {
	t.Helper()
	name := fmt.Sprint("station-", number)
	onMachine := func(args string) { harness.Succeed(t, exec.Command("ip", strings.Fields(args)...)) }
	onMachine("netns add " + name)
	onMachine(fmt.Sprintf("link add %[1]s up master %[2]s type veth peer name eth0 netns %[1]s", name, machine.Link))
	t.Cleanup(func() {
		onMachine("link delete " + name)
		onMachine("netns delete " + name)
	})
	s := &station{t: t, netns: "/run/netns/" + name, number: number}
	// Looking for duplicates would leave the link without IPv6 for a second or two.
	s.run("sh", "-c", "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad")
	s.ip("link set lo up")
	s.ip("link set eth0 up")
	for _, f := range families() {
		// No name server is in reach, and the doctor would wait for one.
		s.ip("%s rule add dport 53 unreachable", f.flag())
	}
	s.configure()
	return s
}

func (s *station) configure() {
	s.t.Helper()
	for _, f := range families() {
		s.ip("address add %s dev eth0", f.address(s.number))
		s.ip("route replace default via %s", f.address(1).Addr())
	}
}

// renumber replaces the station's addresses.
func (s *station) renumber(number int) {
	s.t.Helper()
	s.ip("address flush dev eth0 scope global")
	s.number = number
	s.configure()
}

func (s *station) address(f family) string { return f.address(s.number).Addr().String() }

func (s *station) run(program string, args ...string) string {
	s.t.Helper()
	return harness.Succeed(s.t, child.CommandIn(s.netns, program, args...))
}

func (s *station) ip(format string, args ...any) string {
	s.t.Helper()
	return s.run("ip", strings.Fields(fmt.Sprintf(format, args...))...)
}

// routes lists those through a gateway, but for the default ones, as "<range> via <gateway>".
func (s *station) routes() []string {
	s.t.Helper()
	var found []string
	for _, f := range families() {
		var table []struct{ Dst, Gateway string }
		expect.NoError(s.t, json.Unmarshal([]byte(s.ip("-json %s route show", f.flag())), &table))
		for _, route := range table {
			if route.Gateway != "" && route.Dst != "default" {
				found = append(found, route.Dst+" via "+route.Gateway)
			}
		}
	}
	return found
}

// awaitRoutes waits until the station has these and no others.
func (s *station) awaitRoutes(want ...[]string) {
	s.t.Helper()
	expect.Eventually(s.t, "the routes of "+s.address(ipv4), func(context.Context) error { return sameSet(s.routes(), want...) })
}
