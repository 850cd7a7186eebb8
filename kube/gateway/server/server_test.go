package server

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/ports"
	"github.com/vkubelet/vkubelet/kube/gateway/services"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

func (r *rig) slices() []discoveryv1.EndpointSlice {
	r.t.Helper()
	list, err := r.client.DiscoveryV1().EndpointSlices(namespace).List(r.t.Context(), metav1.ListOptions{})
	must(r.t, err)
	return list.Items
}

// publishes reports whether both the Service and the slices have the node's port.
func (r *rig) publishesForShop(port int32) bool {
	recorded, err := recordedOwners(r.slices())
	must(r.t, err)
	return recorded[port] == "shop" && slices.ContainsFunc(r.service().Spec.Ports, func(p v1.ServicePort) bool { return p.Port == port })
}

func TestOnlyTheHolderOfAMembersKeyLinks(t *testing.T) {
	for reason, prepare := range map[string]func(*rig) *testAgent{
		"there is no Node": func(r *rig) *testAgent { return r.newAgent("shop") },
		"lacks the label": func(r *rig) *testAgent {
			a := r.newAgent("shop")
			a.node.Labels = nil
			return a.register()
		},
		"key is not the one": func(r *rig) *testAgent {
			r.newAgent("shop").register()
			other := r.newAgent("lab").register()
			other.node.Name = "shop"
			return other
		},
		"the gateway runs on": func(r *rig) *testAgent { return r.newAgent("home").register() },
	} {
		t.Run(reason, func(t *testing.T) {
			r := newRig(t)
			a := prepare(r)
			r.start()
			_, _, err := a.greet(gateway.Hello{Node: a.node.Name, KubeletAPI: true})
			if _, refused := errors.AsType[*tunnel.Refusal](err); !refused || !strings.Contains(err.Error(), reason) {
				t.Errorf("got %v", err)
			}
			if got := r.server.kubelets.owners(); len(got) > 0 {
				t.Errorf("it got a port: %v", got)
			}
		})
	}
}

func TestLinkFollowsItsNode(t *testing.T) {
	r := newRig(t)
	r.start()
	a := r.newAgent("shop").register()
	probe := func() gateway.Welcome {
		_, welcome, err := r.newAgent("stranger").greet(gateway.Hello{Node: "shop", Probe: true})
		must(t, err)
		return welcome
	}
	if got := probe(); got != (gateway.Welcome{}) {
		t.Errorf("before the link, a probe gets %+v", got)
	}
	first, port := a.link(true)
	if got := probe(); !r.publishesForShop(port) || got != (gateway.Welcome{KubeletPort: port, Linked: true}) {
		t.Errorf("port %d is published: %v; a probe gets %+v", port, r.publishesForShop(port), got)
	}
	r.wantReach(port, "shop")

	second, _ := a.link(true)
	r.awaitEnd(first)
	if _, err := tunnel.Open(t.Context(), second, gateway.Request{Target: gateway.KubeletAPI}); err == nil || !strings.Contains(err.Error(), "takes no streams") {
		t.Errorf("a stream to another target gave %v", err)
	}
	if _, err := tunnel.Open(t.Context(), second, gateway.Request{Target: gateway.ServicePort, Pod: "1", Namespace: "a", Service: "b", Port: 1}); err == nil {
		t.Error("an unknown pod reached an unknown Service")
	}
	r.wantReach(port, "shop")

	// The agent restarts with a new key. A connection that comes meanwhile waits.
	a = r.newAgent("shop").register()
	r.awaitEnd(second)
	waiting, err := r.dial(port)
	must(t, err)
	third, _ := a.link(true)
	if got, err := tunnel.Receive[string](waiting); got != "shop" {
		t.Errorf("the waiting connection got %q: %v", got, err)
	}

	must(t, r.client.CoreV1().Nodes().Delete(t.Context(), "shop", metav1.DeleteOptions{}))
	r.awaitEnd(third)
	r.await("the port to leave the Service", func() bool { return len(r.service().Spec.Ports) == 1 })
	if _, other := r.newAgent("lab").register().link(true); other == port {
		t.Error("another node got the freed port")
	}
	if _, again := a.register().link(true); again != port {
		t.Errorf("after a re-registration the port is %d, want %d", again, port)
	}

	last, none := a.link(false)
	r.await("the unwanted port to leave the Service", func() bool { return !r.publishesForShop(port) })
	if state := r.server.State("shop"); none != 0 || state != (services.NodeState{Member: true, Linked: true}) {
		t.Errorf("with no kubelet API, got port %d and the state %+v", none, state)
	}
	must(t, last.Close())
	r.await("the grace to end", func() bool { return !r.server.State("shop").Linked })
}

func TestRecordedPortsOutrankWhatNodesClaim(t *testing.T) {
	r := newRig(t)
	squatted := r.settings.KubeletPorts.First
	squatter := r.newAgent("squatter").advertise(squatted)
	squatter.node.Labels = nil
	squatter.register()
	r.start()
	honest, gone := r.newAgent("honest").register(), r.newAgent("gone").register()
	_, port := honest.link(true)
	_, freed := gone.link(true)
	if port == squatted {
		t.Fatal("got a port that another Node advertises")
	}
	must(t, r.stop())
	for _, slice := range r.slices() {
		if len(slice.Endpoints) > 0 && *slice.Endpoints[0].Conditions.Ready {
			t.Errorf("%s is ready after the stop", slice.Name)
		}
	}

	must(t, r.client.CoreV1().Nodes().Delete(t.Context(), "gone", metav1.DeleteOptions{}))
	liar, heir := r.newAgent("liar").advertise(port), r.newAgent("heir").advertise(freed)
	r.newAgent("unrecorded").advertise(r.settings.KubeletPorts.Last)
	r.settings.Pod.Name = "gateway-2"
	r.start()
	for _, a := range []*testAgent{liar, heir} {
		if _, got := a.link(true); got == port || got == freed || got == squatted {
			t.Errorf("%s got port %d, which is another's", a.node.Name, got)
		}
	}
	honest.link(true)
	r.wantReach(port, "honest")
	if got := r.server.kubelets.portOf("unrecorded"); got != r.settings.KubeletPorts.Last {
		t.Errorf("the node with no record got port %d", got)
	}
}

func TestServiceAndSlicesAreRepaired(t *testing.T) {
	r := newRig(t)
	r.start()
	_, port := r.newAgent("shop").register().link(true)
	before := r.slices()
	for _, slice := range before {
		must(t, r.client.DiscoveryV1().EndpointSlices(namespace).Delete(t.Context(), slice.Name, metav1.DeleteOptions{}))
	}
	client := r.client.CoreV1().Services(namespace)
	must(t, client.Delete(t.Context(), gateway.Name, metav1.DeleteOptions{}))
	_, err := client.Create(t.Context(), manifestService("10.96.0.77"), metav1.CreateOptions{})
	must(t, err)
	r.await("the repair", func() bool {
		record, _ := gateway.RecordOf(r.service())
		return record.Address.String() == "10.96.0.77" && r.publishesForShop(port) && len(r.slices()) == len(before)
	})
	if got := sliceNamed(r.slices(), r.server.ledger.name).Annotations[kubeletLedgerAnnotation]; !strings.Contains(got, fmt.Sprint(port)) {
		t.Errorf("the ledger is %q, and lacks port %d", got, port)
	}
}

func TestNodeLinksAlthoughNoPortIsFree(t *testing.T) {
	r := newRig(t)
	r.settings.KubeletPorts.Last = r.settings.KubeletPorts.First
	r.start()
	r.newAgent("first").register().link(true)
	if _, port := r.newAgent("second").register().link(true); port != 0 {
		t.Errorf("got port %d", port)
	}
	r.await("the event", func() bool {
		return slices.ContainsFunc(r.client.Actions(), func(action clienttesting.Action) bool {
			create, ok := action.(clienttesting.CreateAction)
			return ok && action.Matches("create", "events") && create.GetObject().(*v1.Event).Reason == "KubeletPortsExhausted"
		})
	})
}

func TestConnectionPastALimitIsReset(t *testing.T) {
	r := newRig(t)
	r.start()
	_, busy := r.newAgent("busy").register().link(true)
	session, calm := r.newAgent("calm").register().link(true)
	for range r.settings.MaxConnections / 8 / 4 {
		r.wantReach(busy, "busy")
	}
	if _, err := r.reach(busy); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("one more got %v", err)
	}
	r.wantReach(calm, "calm")
	must(t, session.Close())
	r.await("the lost link's connection to count no more", func() bool { return r.server.limiter.count(gateway.KubeletAPI) == 2 })
}

func TestIdleSocketsLockNoNodeOut(t *testing.T) {
	r := newRig(t)
	r.start()
	for range maxHandshakes + 10 {
		_, err := r.dial(r.settings.LinkPort)
		must(t, err)
	}
	_, port := r.newAgent("shop").register().link(true)
	r.wantReach(port, "shop")
}

func TestNoShareStarvesAnother(t *testing.T) {
	l := newLimiter(64)
	var releases []func()
	for i, step := range []struct {
		node   string
		target gateway.Target
		pod    types.UID
		want   int
	}{
		{"a", gateway.PodPort, "1", 14},
		{"a", gateway.ServicePort, "1", 0},  // both directions count
		{"b", gateway.ServicePort, "2", 14}, // in the name of a's pod
		{"a", gateway.PodPort, "2", 14},
		{"a", gateway.PodPort, "3", 0},
		{"c", gateway.PodPort, "4", 14},
		{"d", gateway.PodPort, "5", 0},
		{"a", gateway.KubeletAPI, "", 2}, {"b", gateway.KubeletAPI, "", 2}, {"c", gateway.KubeletAPI, "", 2}, {"d", gateway.KubeletAPI, "", 2},
		{"e", gateway.KubeletAPI, "", 0},
	} {
		got := 0
		for ; got <= 64; got++ {
			release, err := l.acquire(step.node, gateway.Request{Target: step.target, Pod: step.pod})
			if resultOf(err) == resultLimit {
				break
			}
			releases = append(releases, release)
		}
		if got != step.want {
			t.Errorf("step %d got %d connections, want %d", i, got, step.want)
		}
	}
	for _, release := range releases {
		release()
	}
	if len(l.open) > 0 {
		t.Errorf("left over: %v", l.open)
	}
}

func TestSlicesHoldAHundredPortsAtMost(t *testing.T) {
	all := owners{}
	for port := int32(11050); port < 11300; port++ {
		all[port] = fmt.Sprint("node-", port)
	}
	settings := Settings{Pod: services.Pod{IPs: []netip.Addr{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")}}}
	sizes := map[string]int{}
	for _, slice := range wantedSlices(settings, all, true) {
		sizes[strings.TrimPrefix(slice.Name, gateway.Name+"-")] = len(slice.Ports)
	}
	if want := map[string]int{
		"link-ipv4": 1, "kubelet-11000-ipv4": 50, "kubelet-11100-ipv4": 100, "kubelet-11200-ipv4": 100,
		"link-ipv6": 1, "kubelet-11000-ipv6": 50, "kubelet-11100-ipv6": 100, "kubelet-11200-ipv6": 100,
	}; !maps.Equal(sizes, want) {
		t.Errorf("got %v", sizes)
	}
}

func TestServiceKeepsTheOperatorsLinkPortAndNodePorts(t *testing.T) {
	link := v1.ServicePort{Name: linkPortName, Protocol: v1.ProtocolTCP, Port: 443, NodePort: 30443}
	current := []v1.ServicePort{{Name: "kubelet-11000", Port: 1, NodePort: 30001}, {Name: "kubelet-11001", Port: 11001}, link}
	got := wantedPorts(current, 10270, ports.Range{First: 11000, Last: 19999}, owners{11000: "shop"})
	if len(got) != 2 || got[0] != link || got[1].Port != 11000 || got[1].NodePort != 30001 {
		t.Errorf("got %v", got)
	}
}
