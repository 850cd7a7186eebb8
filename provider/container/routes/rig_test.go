//go:build linux

package routes

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/namespace"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/setting"
)

const (
	// onHost stands for the test's own network namespace.
	onHost = "/proc/self/ns/net"

	masqueradeChain = "VKUBELET-POSTROUTING"
	forwardChain    = "VKUBELET-FORWARD"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

// rig is a node with the real plugins.
type rig struct {
	dir     string
	options network.Options
}

func newRig(t *testing.T) *rig {
	isolate.Need(t)
	options := network.Options{Bridge: true, Routes: true, BinDirs: filepath.SplitList(os.Getenv("CNI_PATH")), ConfDir: setting.Path(t.TempDir())}
	if err := options.Check(); err != nil {
		isolate.Skip(t, err.Error())
	}
	return &rig{t.TempDir(), options}
}

// open stands for the start of an agent.
func (r *rig) open(t *testing.T, cidrs ...string) Router {
	log := slog.New(slog.DiscardHandler)
	n, err := network.Open(r.options, network.Host{StateDir: r.dir, Log: log, PodCIDRs: func() []string { return cidrs }})
	must(t, err)
	t.Cleanup(func() { reset(t, Router{n, log}) })
	return Router{n, log}
}

func reset(t *testing.T, n Router) {
	t.Helper()
	must(t, n.Withdraw(context.Background()))
	must(t, n.Network.Reset(context.Background()))
}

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

func (r *rig) openRouter(t *testing.T) Router {
	return r.open(t, toStrings(neighbour(1).PodCIDRs)...)
}

func apply(t *testing.T, n Router, topology provider.Topology) provider.Routing {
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
		if strings.HasSuffix(line, " -m comment --comment peers -j RETURN\n") {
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

func eventually(t *testing.T, holds func() bool, describe func() string) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal(describe())
		}
	}
}

func newNetns(t testing.TB) string {
	set := namespace.Set(t.TempDir())
	must(t, set.Create(namespace.Spec{Network: true, Hostname: "pod"}))
	t.Cleanup(func() { must(t, set.Remove()) })
	return set.Network()
}

func attach(t testing.TB, n Router, name string) (netns string, ips []string) {
	t.Helper()
	netns = newNetns(t)
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID("uid-" + name)}}
	ips, err := n.Network.Attach(t.Context(), pod, netns)
	must(t, err)
	return netns, ips
}

func in(t *testing.T, netns string, work func() error) {
	t.Helper()
	target, err := os.Open(netns)
	must(t, err)
	defer target.Close()
	home, err := os.Open(onHost)
	must(t, err)
	defer home.Close()
	runtime.LockOSThread()
	must(t, unix.Setns(int(target.Fd()), unix.CLONE_NEWNET))
	err = work()
	must(t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
	runtime.UnlockOSThread()
	must(t, err)
}

// serve tells each caller of port 80 its address.
func serve(t *testing.T, netns string) {
	for _, family := range []string{"tcp4", "tcp6"} {
		var listener net.Listener
		in(t, netns, func() (err error) {
			listener, err = net.Listen(family, ":80")
			return err
		})
		t.Cleanup(func() { listener.Close() })
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				fmt.Fprint(conn, conn.RemoteAddr().(*net.TCPAddr).IP)
				conn.Close()
			}
		}()
	}
}

func wantSeenAs(t *testing.T, from, ip, want string) {
	t.Helper()
	var conn net.Conn
	in(t, from, func() (err error) {
		conn, err = net.DialTimeout("tcp", net.JoinHostPort(ip, "80"), 10*time.Second)
		return err
	})
	defer conn.Close()
	if got, _ := io.ReadAll(conn); string(got) != want {
		t.Errorf("%s saw the caller as %q, want %q", ip, got, want)
	}
}

// uplink joins the host, at 192.0.2.1 and 2001:db8::1, to its router in a new namespace, at .2 and ::2.
func uplink(t *testing.T) string {
	router := newNetns(t)
	file, err := os.Open(router)
	must(t, err)
	defer file.Close()
	link := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "uplink"}, PeerName: "uplink", PeerNamespace: netlink.NsFd(file.Fd())}
	must(t, netlink.LinkAdd(link))
	t.Cleanup(func() { must(t, netlink.LinkDel(link)) })
	for i, netns := range []string{onHost, router} {
		in(t, netns, func() error {
			end, err := netlink.LinkByName("uplink")
			must(t, err)
			must(t, os.WriteFile("/proc/sys/net/ipv6/conf/uplink/accept_dad", []byte("0"), 0o600))
			for _, format := range []string{"192.0.2.%d/24", "2001:db8::%d/64"} {
				address, _ := netlink.ParseAddr(fmt.Sprintf(format, i+1))
				must(t, netlink.AddrAdd(end, address))
			}
			return netlink.LinkSetUp(end)
		})
	}
	must(t, netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP("192.0.2.2")}))
	return router
}

func command(t *testing.T, line string) string {
	t.Helper()
	words := strings.Fields(line)
	out, err := exec.Command(words[0], words[1:]...).Output()
	must(t, err)
	return string(out)
}

func firewall(t *testing.T) string {
	return command(t, "iptables -S") + command(t, "iptables -t nat -S") + command(t, "ip6tables -S") + command(t, "ip6tables -t nat -S")
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one with %q", err, part)
		}
	}
}

// useIPTables puts one of the two back-ends first on PATH.
func useIPTables(t *testing.T, backEnd string) {
	program, err := exec.LookPath("xtables-" + backEnd + "-multi")
	if err != nil {
		isolate.Skip(t, err.Error())
	}
	dir := t.TempDir()
	for _, name := range []string{"iptables", "iptables-restore", "ip6tables", "ip6tables-restore"} {
		must(t, os.Symlink(program, dir+"/"+name))
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	if err := exec.Command("ip6tables", "-t", "nat", "-S").Run(); err != nil {
		isolate.Skip(t, err.Error())
	}
}

// background runs a task until the test's clean-up.
func background(t *testing.T, task func(context.Context)) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { task(t.Context()) })
}
