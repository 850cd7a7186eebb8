package exports

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/slurm/egress"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func service(name, ips string, ports ...int32) spool.Service {
	s := spool.Service{ClusterIPs: strings.Fields(ips)}
	s.Namespace, s.Name, _ = strings.Cut(name, "/")
	for _, port := range ports {
		s.Ports = append(s.Ports, spool.ServicePort{Port: port})
	}
	return s
}

// addEth0 makes the test's own network a pod's.
func addEth0(t *testing.T) netlink.Link {
	eth0 := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "eth0", Flags: net.FlagUp}, PeerName: "outside"}
	must(t, netlink.LinkAdd(eth0))
	must(t, netlink.AddrAdd(eth0, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(egress.PodIP), Mask: net.CIDRMask(24, 32)}}))
	t.Cleanup(func() { _ = netlink.LinkDel(eth0) })
	return eth0
}

// start returns a Server whose Services say their name and port, and then wait for the client's end.
func start(t *testing.T) (*Server, <-chan provider.Event) {
	isolate.Need(t)
	events := make(chan provider.Event, 16)
	s, err := Start(t.Context(), Options{
		Namespace: "shop", Domain: "cluster.local", Log: slog.New(slog.DiscardHandler),
		Event: func(event provider.Event) { events <- event },
		Carry: func(_ context.Context, conn net.Conn, service types.NamespacedName, port int32) error {
			if service.Name == "refused" {
				return errors.New("the gateway refuses it")
			}
			_, _ = fmt.Fprintln(conn, fmt.Sprint(service, ":", port))
			_, _ = io.Copy(io.Discard, conn)
			return conn.Close()
		},
	})
	must(t, err)
	t.Cleanup(func() { must(t, netlink.LinkDel(s.network.podLink)) })
	return s, events
}

// greeting keeps its connection until the test ends.
func greeting(t *testing.T, address string) string {
	conn, err := net.DialTimeout("tcp", address, 10*time.Second)
	var text string
	if err == nil {
		t.Cleanup(func() { conn.Close() })
		_, err = fmt.Fscanln(conn, &text)
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	must(t, err)
	return text
}

func resolve(t *testing.T, name string) []string {
	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, egress.NameServerIP+":53")
	}}
	addresses, err := resolver.LookupHost(t.Context(), name+".svc.cluster.local.")
	if failure, ok := errors.AsType[*net.DNSError](err); !ok || !failure.IsNotFound {
		must(t, err)
	}
	return addresses
}

func TestServicesComeChangeAndGo(t *testing.T) {
	s, events := start(t)
	s.Set(t.Context(), []spool.Service{service("shop/db", "fd00::1 10.96.0.1", 80), service("shop/refused", "10.96.0.2", 80), service("shop/six", "fd00::2", 80)})
	eth0 := addEth0(t)
	own, err := net.Listen("tcp", ":80")
	must(t, err)
	defer own.Close()

	equal(t, "a Service at a port that the pod has too", greeting(t, "10.96.0.1:80"), "shop/db:80")
	equal(t, "its addresses", resolve(t, "db.shop"), []string{"10.96.0.1"})
	equal(t, "another of its ports", greeting(t, "10.96.0.1:81"), "connection refused")
	equal(t, "one that the gateway refuses", greeting(t, "10.96.0.2:80"), "connection reset by peer")
	equal(t, "the addresses of one with IPv6 alone", resolve(t, "six.shop"), nil)
	equal(t, "its event", strings.Contains((<-events).Message, "shop/six, which has no IPv4 address"), true)

	podLink, err := net.InterfaceByName(podLinkName)
	must(t, err)
	addresses, err := podLink.Addrs()
	must(t, err)
	equal(t, "the addresses of the pod's end", len(addresses), 0)
	equal(t, "that eth0 comes first", eth0.Attrs().Index < podLink.Index, true)

	// So it is when the program behind eth0 is started again.
	must(t, netlink.LinkDel(eth0))
	addEth0(t)
	s.Set(t.Context(), []spool.Service{service("other/heir", "10.96.0.1", 80, 81), service("shop/six", "fd00::2", 80)})
	equal(t, "an address that has passed on", greeting(t, "10.96.0.1:80"), "other/heir:80")
	equal(t, "a new port", greeting(t, "10.96.0.1:81"), "other/heir:81")
	equal(t, "a Service that is no longer exported", greeting(t, "10.96.0.2:80"), "connection refused")
	equal(t, "its addresses", resolve(t, "refused.shop"), nil)
	equal(t, "further events", len(events), 0)
}

func TestConnectionBeyondTheLimitIsReset(t *testing.T) {
	s, events := start(t)
	addEth0(t)
	s.Set(t.Context(), []spool.Service{service("shop/db", "10.96.0.1", 80)})
	for range link.MaxConnections {
		equal(t, "a connection", greeting(t, "10.96.0.1:80"), "shop/db:80")
	}
	equal(t, "one more", greeting(t, "10.96.0.1:80"), "connection reset by peer")
	equal(t, "the event", (<-events).Reason, ReasonLimit)
}

func TestOtherNamespacesCannotCrowdOutThePodsOwn(t *testing.T) {
	own := service("shop/db", "10.96.0.2", 80)
	reachable, problems := choose([]spool.Service{service("a/wide", "10.96.0.1", slices.Repeat([]int32{80}, maxPorts)...), own}, "shop")
	equal(t, "the Services", reachable, []spool.Service{own})
	equal(t, "that the other is named", strings.Contains(fmt.Sprint(problems), "a/wide"), true)
}
