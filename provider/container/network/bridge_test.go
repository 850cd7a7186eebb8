//go:build linux

package network

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func withPorts(name string, ports ...v1.ContainerPort) *v1.Pod {
	return podWith(name, v1.PodSpec{Containers: []v1.Container{{Ports: ports}}})
}

func TestBridgeCarriesTrafficAndLeavesNothing(t *testing.T) {
	r := newRig(t)
	router := uplink(t, 1400)
	for _, program := range []string{"iptables", "ip6tables"} {
		command(t, program+" -P FORWARD DROP")
		command(t, program+" -t nat -A POSTROUTING -o other -j MASQUERADE")
		t.Cleanup(func() {
			command(t, program+" -P FORWARD ACCEPT")
			command(t, program+" -t nat -F POSTROUTING")
		})
	}
	before := firewall(t)
	n := r.openBridge(t, "fd00:1::/64", "10.1.0.0/24")
	client, clientIPs := attach(t, n, withPorts("client"))
	shared := firewall(t)
	if strings.Contains(shared, "CNI-") {
		t.Errorf("a pod without host ports has rules of its own:\n%s", shared)
	}
	pod := withPorts("server",
		v1.ContainerPort{ContainerPort: 80, HostPort: 8080},
		v1.ContainerPort{ContainerPort: 53, HostPort: 5353, HostIP: "192.0.2.1", Protocol: v1.ProtocolUDP})
	server, serverIPs := attach(t, n, pod)
	if diff := cmp.Diff([]string{"10.1.0.3", "fd00:1::3"}, serverIPs); diff != "" {
		t.Fatal(diff)
	}
	serve(t, server)
	serve(t, router)
	for i, at := range []struct{ gateway, node, router string }{{"10.1.0.1", "192.0.2.1", "192.0.2.2"}, {"fd00:1::1", "2001:db8::1", "2001:db8::2"}} {
		wantSeenAs(t, client, serverIPs[i], "80", clientIPs[i])
		wantSeenAs(t, onHost, serverIPs[i], "80", at.gateway)
		wantSeenAs(t, client, at.router, "80", at.node)
		wantSeenAs(t, router, at.node, "8080", at.router)
	}
	wantSeenAs(t, onHost, "127.0.0.1", "8080", "10.1.0.1")
	if _, err := os.Stat("/proc/sys/net/bridge"); err == nil {
		wantSeenAs(t, server, "192.0.2.1", "8080", "10.1.0.1")
	}
	if rules := firewall(t); !strings.Contains(rules, "-d 192.0.2.1/32 -p udp -m udp --dport 5353 -j DNAT --to-destination 10.1.0.3:53") {
		t.Errorf("no rule for the UDP port:\n%s", rules)
	}
	in(t, client, func() error {
		link, err := netlink.LinkByName("eth0")
		if err == nil && link.Attrs().MTU != 1400 {
			t.Errorf("the pod's MTU is %d, want the uplink's", link.Attrs().MTU)
		}
		return err
	})

	must(t, n.Detach(t.Context(), pod.UID, server))
	if rules := firewall(t); strings.Contains(rules, "8080") || strings.Contains(rules, "5353") {
		t.Errorf("host ports are left:\n%s", rules)
	}
	// Reset finds the bridge even when the setting has since changed.
	r.options.Bridge = false
	must(t, r.open(t).Reset(t.Context()))
	if left := r.leftovers(t); len(left) > 0 {
		t.Errorf("left: %v", left)
	}
	if link, err := findLink(); link != nil || err != nil {
		t.Errorf("the bridge is left: %v", err)
	}
	if diff := cmp.Diff(before, firewall(t)); diff != "" {
		t.Error(diff)
	}
}

func TestBridgeStaysTheSameAsPodsAndAgentsComeAndGo(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	r := newRig(t)
	uplink(t, 1400)
	describe := func() string {
		link, err := findLink()
		must(t, err)
		return fmt.Sprint(link.Attrs().HardwareAddr, link.Attrs().MTU, firewall(t))
	}
	var first string
	for range 2 {
		n := r.openBridge(t, "10.1.0.0/24")
		netns, _ := attach(t, n, withPorts("web"))
		if first == "" {
			first = describe()
		}
		must(t, n.Detach(t.Context(), "uid-web", netns))
		if left := r.leftovers(t); len(left) > 0 {
			t.Errorf("left: %v", left)
		}
		if diff := cmp.Diff(first, describe()); diff != "" {
			t.Error(diff)
		}
	}
}

func TestConcurrentPodsGetDistinctAddressesUntilNoneIsLeft(t *testing.T) {
	r := newRig(t)
	n := r.openBridge(t, "10.1.0.0/29")
	var group sync.WaitGroup
	var taken sync.Map
	for i := range 5 {
		netns := newNetns(t)
		group.Go(func() {
			ips, err := n.Attach(t.Context(), withPorts(fmt.Sprint("web-", i)), netns)
			if _, twice := taken.LoadOrStore(fmt.Sprint(ips), i); twice || err != nil {
				t.Errorf("got %v, %v", ips, err)
			}
		})
	}
	group.Wait()
	before := r.leftovers(t)
	_, err := n.Attach(t.Context(), withPorts("extra"), newNetns(t))
	wantError(t, err, "no IP addresses available")
	if diff := cmp.Diff(before, r.leftovers(t)); diff != "" {
		t.Error(diff)
	}
}

func TestAddressesComeBackAfterACrash(t *testing.T) {
	r := newRig(t)
	writeFile(t, r.dir+"/state/ipam/"+bridgeNetwork+"/10.1.0.2", "")
	writeFile(t, r.dir+"/state/attachments/.uid-web.json123", "{")
	// The range has room for one pod.
	n, pod := r.openBridge(t, "10.1.0.0/30"), withPorts("web")
	netns, _ := attach(t, n, pod)
	_, err := n.Attach(t.Context(), pod, netns)
	must(t, err)

	must(t, unix.Unmount(netns, 0))
	must(t, n.Detach(t.Context(), pod.UID, netns))
	must(t, n.Detach(t.Context(), pod.UID, netns))
	r.wantNothingLeft(t)
}

func TestBandwidthAnnotationsShapeABridgePod(t *testing.T) {
	r := newRig(t)
	n, pod := r.openBridge(t, "10.1.0.0/24"), withPorts("web")
	pod.Annotations = map[string]string{"kubernetes.io/ingress-bandwidth": "8M"}
	netns := newNetns(t)
	if _, err := n.Attach(t.Context(), pod, netns); err != nil {
		// The kernel may lack the queueing discipline.
		wantError(t, err, "create qdisc")
		r.wantNothingLeft(t)
		isolate.Skip(t, err.Error())
	}
	queues, err := netlink.QdiscList(nil)
	must(t, err)
	if !slices.ContainsFunc(queues, func(queue netlink.Qdisc) bool {
		bucket, ok := queue.(*netlink.Tbf)
		return ok && bucket.Rate == 1e6
	}) {
		t.Errorf("no queue of 1 MB a second among %v", queues)
	}
	must(t, n.Detach(t.Context(), pod.UID, netns))
	r.wantNothingLeft(t)
}

func TestBridgeFollowsTheNodesPodCIDR(t *testing.T) {
	r := newRig(t)
	n := r.openBridge(t)
	if problem := n.Problem(); problem == nil || !strings.Contains(problem.Message, "--allocate-node-cidrs") {
		t.Errorf("without a pod CIDR: %v", problem)
	}
	for _, prefix := range []string{"10.1.0.", "10.2.0."} {
		r.cidrs = []string{prefix + "0/24"}
		if problem := n.Problem(); problem != nil {
			t.Fatal(problem)
		}
		netns, ips := attach(t, n, withPorts("web"))
		serve(t, netns)
		wantSeenAs(t, onHost, ips[0], "80", prefix+"1")
		must(t, n.Detach(t.Context(), "uid-web", netns))
	}
	if rules := firewall(t); strings.Contains(rules, "10.1.0.") {
		t.Errorf("the old range is left:\n%s", rules)
	}
}

func TestAddressesAreLostOnlyOutsideKnownRangesOfTheBridge(t *testing.T) {
	for _, c := range []struct {
		bridge bool
		cidrs  string
		want   bool
	}{
		{true, "10.1.0.0/24 fd00:1::/64", false},
		{true, "10.2.0.0/24 fd00:1::/64", true},
		{true, "10.1.0.0/24", true},
		{true, "", false},
		{false, "10.2.0.0/24", false},
	} {
		r := rigIn(t.TempDir())
		r.options.Bridge, r.cidrs = BridgeChoice(c.bridge), strings.Fields(c.cidrs)
		n, err := r.tryOpen()
		must(t, err)
		if got := n.Lost([]string{"10.1.0.2", "fd00:1::2"}); got != c.want {
			t.Errorf("%+v: got %t", c, got)
		}
	}
}

func TestAnotherAgentLeavesTheBridgeAlone(t *testing.T) {
	first := newRig(t)
	netns, ips := attach(t, first.openBridge(t, "10.1.0.0/24"), withPorts("web"))
	before := firewall(t)
	second := newRig(t).openBridge(t, "10.2.0.0/24")
	_, err := second.Attach(t.Context(), withPorts("db"), newNetns(t))
	wantError(t, err, first.dir)
	must(t, second.Reset(t.Context()))
	serve(t, netns)
	wantSeenAs(t, onHost, ips[0], "80", "10.1.0.1")
	if diff := cmp.Diff(before, firewall(t)); diff != "" {
		t.Error(diff)
	}
}

func TestCheckNamesWhatTheBridgeLacks(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	writeFile(t, dir+"/bridge", "")
	must(t, Options{BinDirs: []string{dir}}.Check())
	wantError(t, Options{Bridge: true, BinDirs: []string{dir}}.Check(), dir+": host-local, portmap (", "VKUBELET_CNI_BIN_DIR", "iptables package")
}

func BenchmarkBridge(b *testing.B) {
	for name, cidrs := range map[string][]string{"IPv4": {"10.1.0.0/24"}, "dual-stack": {"10.1.0.0/24", "fd00:1::/64"}} {
		for _, hostPort := range []int32{0, 8080} {
			b.Run(fmt.Sprint(name, ",hostPort=", hostPort), func(b *testing.B) {
				n, pod := newRig(b).openBridge(b, cidrs...), withPorts("web", v1.ContainerPort{ContainerPort: 80, HostPort: hostPort})
				attach(b, n, withPorts("first"))
				var attaching, detaching time.Duration
				for b.Loop() {
					start := time.Now()
					netns, _ := attach(b, n, pod)
					attached := time.Now()
					must(b, n.Detach(b.Context(), pod.UID, netns))
					attaching, detaching = attaching+attached.Sub(start), detaching+time.Since(attached)
				}
				b.ReportMetric(attaching.Seconds()*1e3/float64(b.N), "ms/attach")
				b.ReportMetric(detaching.Seconds()*1e3/float64(b.N), "ms/detach")
			})
		}
	}
}
