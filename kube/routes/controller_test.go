package routes

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	clienttesting "k8s.io/client-go/testing"

	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
)

// rig is a running Controller, and its Router.
type rig struct {
	nodes  typedv1.NodeInterface
	denied atomic.Bool
	watch  atomic.Pointer[watch.Interface]

	mu       sync.Mutex
	routing  provider.Routing
	err      error
	drifted  func()
	passes   int
	topology provider.Topology
	network  node.PodNetwork
	events   []string
}

func (r *rig) Route(_ context.Context, topology provider.Topology) (routing provider.Routing, err error) {
	r.locked(func() { r.passes, r.topology, routing, err = r.passes+1, topology, r.routing, r.err })
	return routing, err
}

func (r *rig) WatchRoutes(ctx context.Context, drifted func()) {
	r.locked(func() { r.drifted = drifted })
	<-ctx.Done()
}

func (r *rig) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// after makes a change, and returns how many passes the next hour brings.
func (r *rig) after(change func()) (passes int) {
	r.locked(func() {
		r.passes = 0
		change()
	})
	time.Sleep(time.Hour)
	synctest.Wait()
	r.locked(func() { passes = r.passes })
	return passes
}

func start(t *testing.T, nodes ...runtime.Object) *rig {
	client := fake.NewClientset(nodes...)
	r := &rig{nodes: client.CoreV1().Nodes()}
	forbidden := apierrors.NewForbidden(v1.Resource("nodes"), "", errors.New("no binding"))
	client.PrependReactor("list", "nodes", func(clienttesting.Action) (bool, runtime.Object, error) { return r.denied.Load(), nil, forbidden })
	client.PrependWatchReactor("nodes", func(action clienttesting.Action) (bool, watch.Interface, error) {
		if r.denied.Load() {
			return true, nil, forbidden
		}
		opened, err := client.Tracker().Watch(action.GetResource(), "")
		r.watch.Store(&opened)
		return true, opened, err
	})
	c, err := New(Options{
		LocalNode: LocalNode{NodeName: "self"}, Client: client, Router: r, Log: slog.New(slog.DiscardHandler),
		Report: func(network node.PodNetwork) { r.locked(func() { r.network = network }) },
		Event: func(kind, reason, message string) {
			r.locked(func() { r.events = append(r.events, kind+" "+reason+" "+message) })
		},
	})
	must(t, err)
	var tasks sync.WaitGroup
	t.Cleanup(tasks.Wait)
	tasks.Go(func() { _ = c.Watch(t.Context()) })
	r.after(func() {})
	c.Apply(t.Context())
	tasks.Go(func() { _ = c.Run(t.Context()) })
	r.after(func() {})
	return r
}

func newNode(name string, born int64, cidr, address string, labels map[string]string) *v1.Node {
	return &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.Unix(born, 0), Labels: labels},
		Spec:       v1.NodeSpec{PodCIDRs: strings.Fields(cidr)},
		Status: v1.NodeStatus{Addresses: []v1.NodeAddress{
			{Type: v1.NodeExternalIP, Address: "203.0.113.1"}, {Type: v1.NodeInternalIP, Address: address},
		}},
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestOnlyChangesThatBearOnRoutesCauseAPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		kubelet := newNode("kubelet", 1, "10.2.0.0/24", "192.0.2.2", nil)
		mock := newNode("mock", 1, "10.4.0.0/24", "192.0.2.4", map[string]string{node.ProviderLabel: "mock"})
		r := start(t, kubelet, mock,
			newNode("self", 1, "10.1.0.0/24", "192.0.2.1", nil),
			newNode("edge", 2, "10.3.0.9/24", "not-an-address", map[string]string{node.ProviderLabel: "container", "type": "virtual-kubelet"}),
			newNode("cloud", 1, "10.5.0.0/24", "192.0.2.5", map[string]string{"type": "virtual-kubelet"}),
			newNode("fresh", 1, "", "192.0.2.6", nil))
		same(t, "own ranges", "[10.1.0.0/24]", fmt.Sprint(r.topology.Self.PodCIDRs))
		same(t, "peers", "[{kubelet [10.2.0.0/24] [192.0.2.2]} {edge [10.3.0.0/24] []}]", fmt.Sprint(r.topology.Peers))
		same(t, "peers that are older", 1, r.topology.SelfIndex)

		update := func(object *v1.Node) {
			_, err := r.nodes.Update(t.Context(), object, metav1.UpdateOptions{})
			must(t, err)
		}
		same(t, "passes for a heartbeat and a mock's new address", 0, r.after(func() {
			kubelet.Status.Conditions = []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionUnknown}}
			mock.Status.Addresses[1].Address = "192.0.2.44"
			update(kubelet)
			update(mock)
		}))
		same(t, "passes for a burst of changes", 1, r.after(func() {
			kubelet.Status.Addresses[1].Address = "192.0.2.22"
			update(kubelet)
			update(newNode("fresh", 1, "10.6.0.0/24", "192.0.2.6", nil))
			must(t, r.nodes.Delete(t.Context(), "edge", metav1.DeleteOptions{}))
		}))
		same(t, "peers", "[{fresh [10.6.0.0/24] [192.0.2.6]} {kubelet [10.2.0.0/24] [192.0.2.22]}]", fmt.Sprint(r.topology.Peers))
		same(t, "passes for drift", 1, r.after(r.drifted))
	})
}

func TestOddPeersAreReportedOnceAndLeaveTheNodeSchedulable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t)
		r.after(func() {
			for name := range strings.FieldsSeq("a b c d e") {
				r.routing.Unrouted = append(r.routing.Unrouted, provider.Unrouted{Node: name, CIDR: netip.MustParsePrefix("10.2.0.0/24"), Cause: "far"})
			}
			r.drifted()
		})
		r.after(r.drifted)
		const list = "10.2.0.0/24 of node a: far; nor to 10.2.0.0/24 of node b: far; nor to 10.2.0.0/24 of node c: far; nor to 2 more, which vkubelet doctor lists"
		same(t, "condition", node.PodNetwork{Routable: true, Message: "this node's pods are routable, but it has no route to " + list}, r.network)
		same(t, "events", []string{"Warning FailedToCreateRoute No route to " + list}, r.events)
	})
}

func TestAFaultOfThisNodeIsNotBlamedOnItsPeers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t)
		far := provider.Unrouted{Node: "far", CIDR: netip.MustParsePrefix("10.2.0.0/24"), Cause: "on no subnet"}
		near := provider.Unrouted{Node: "near", CIDR: netip.MustParsePrefix("10.3.0.0/24"), Cause: "on no subnet"}
		for range 2 {
			for _, routing := range []provider.Routing{
				{Fault: "the link is down", Unrouted: []provider.Unrouted{far, near}},
				{Unrouted: []provider.Unrouted{far}},
				{Fault: "the kernel refuses"},
			} {
				r.after(func() {
					r.routing = routing
					r.drifted()
				})
			}
		}
		same(t, "events", []string{"Warning FailedToCreateRoute No route to " + far.String()}, r.events)
	})
}

func TestAFailedPassIsRetriedUntilItWorks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t)
		passes := r.after(func() {
			r.err = errors.New("the kernel refuses")
			r.drifted()
		})
		if passes < 100 || passes > 150 {
			t.Errorf("%d passes in an hour, want one each %s", passes, lastRetry)
		}
		same(t, "condition", node.PodNetwork{Message: "the kernel refuses"}, r.network)
		same(t, "passes once it works", 1, r.after(func() { r.err = nil }))
		same(t, "routable", true, r.network.Routable)
	})
}

func TestWithdrawnRightsAreReportedOnceAndCostNoRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t, newNode("edge", 1, "10.2.0.0/24", "192.0.2.2", nil))
		r.after(func() {
			r.denied.Store(true)
			(*r.watch.Load()).Stop()
			must(t, r.nodes.Delete(t.Context(), "edge", metav1.DeleteOptions{}))
		})
		r.after(r.drifted)
		if len(r.events) != 1 || !strings.Contains(r.events[0], "no binding") || len(r.topology.Peers) != 1 || !r.network.Routable {
			t.Errorf("got the events %q, the peers %v and the condition %v", r.events, r.topology.Peers, r.network)
		}
		r.after(func() { r.denied.Store(false) })
		same(t, "peers once the rights are back", 0, len(r.topology.Peers))
	})
}
