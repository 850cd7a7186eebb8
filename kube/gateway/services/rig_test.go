package services

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

// rig is a cluster, and the Nodes and Ports of the gateway that runs in it. It never gives a port twice.
type rig struct {
	t          *testing.T
	client     *fake.Clientset
	controller *Controller
	stop       func()

	mu        sync.Mutex
	states    map[string]NodeState
	listening map[int32]string
	inUse     map[int32]bool
	next, end int32
	events    []string
	writes    int
	// writeErr fails the writes of slices. With lostAnswers they are made all the same.
	writeErr    error
	lostAnswers bool
	sliceLag    time.Duration
}

func newRig(t *testing.T, objects ...runtime.Object) *rig {
	objects = append(objects, gatewayNamespace(t))
	r := &rig{t: t, client: fake.NewClientset(objects...), states: map[string]NodeState{}, listening: map[int32]string{}, next: 20000, end: 30000}
	r.client.PrependReactor("*", "events", func(action clienttesting.Action) (bool, runtime.Object, error) {
		text, event := "a repeat", &v1.Event{}
		if create, ok := action.(clienttesting.CreateAction); ok {
			event = create.GetObject().(*v1.Event)
			text = fmt.Sprint(event.Source.Component, ": ", event.InvolvedObject.Kind, " ", event.InvolvedObject.Name, " ", event.Reason)
		}
		r.locked(func() { r.events = append(r.events, text) })
		return true, event, nil
	})
	r.client.PrependReactor("*", "endpointslices", r.writeSlice)
	r.client.PrependWatchReactor("endpointslices", r.watchSlices)
	return r
}

func (r *rig) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

func (r *rig) writeSlice(action clienttesting.Action) (bool, runtime.Object, error) {
	if action.GetVerb() == "list" {
		return false, nil, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.writes++
	if create, ok := action.(clienttesting.CreateAction); ok {
		for _, port := range create.GetObject().(*discoveryv1.EndpointSlice).Ports {
			if r.listening[*port.Port] == "" {
				r.t.Errorf("a slice is written with the port %d, which has no listener", *port.Port)
			}
		}
	}
	if r.writeErr != nil && r.lostAnswers {
		_, _, _ = clienttesting.ObjectReaction(r.client.Tracker())(action)
	}
	return r.writeErr != nil, nil, r.writeErr
}

func (r *rig) watchSlices(action clienttesting.Action) (bool, watch.Interface, error) {
	source, err := r.client.Tracker().Watch(action.GetResource(), "", action.(clienttesting.WatchActionImpl).ListOptions)
	return true, watch.Filter(source, func(event watch.Event) (watch.Event, bool) {
		var lag time.Duration
		r.locked(func() { lag = r.sliceLag })
		time.Sleep(lag)
		return event, true
	}), err
}

// start runs a new gateway, in the place of any other.
func (r *rig) start(ip string) *rig {
	if r.stop != nil {
		r.stop()
	}
	r.locked(func() { r.inUse = map[int32]bool{} })
	events := kube.NewEvents(r.client.CoreV1())
	c := New(Options{
		ConfirmLead: func(context.Context) error { return nil },
		Client:      r.client, Nodes: r, Ports: r, Pod: gatewayPod(ip), Events: events.GatewayRecorder("home"), Log: slog.New(slog.DiscardHandler),
	})
	ctx, cancel := context.WithCancel(r.t.Context())
	var running sync.WaitGroup
	r.controller, r.stop = c, sync.OnceFunc(func() {
		cancel()
		running.Wait()
		c.Close()
		events.Close()
	})
	r.t.Cleanup(r.stop)
	running.Go(func() { c.Watch(ctx) })
	cache.WaitForCacheSync(ctx.Done(), c.HasSynced)
	c.Recover()
	running.Go(func() { _ = c.Run(ctx) })
	return r
}

func (r *rig) State(node string) NodeState {
	r.mu.Lock()
	defer r.mu.Unlock()
	if state, set := r.states[node]; set {
		return state
	}
	return testNodeState(node)
}

func (r *rig) setFarState(state NodeState) {
	r.locked(func() { r.states["far"] = state })
	r.controller.NodeChanged("far")
}

type closerFunc func()

func (f closerFunc) Close() error {
	f()
	return nil
}

func (r *rig) Listen(port int32, node string, request gateway.Request) (io.Closer, error) {
	r.locked(func() { r.listening[port] = fmt.Sprintf("%s/%s:%d", node, request.Pod, request.Port) })
	return closerFunc(func() { r.locked(func() { delete(r.listening, port) }) }), nil
}

func (r *rig) Claim(port int32) (free bool) {
	r.locked(func() {
		if free = port >= 20000 && !r.inUse[port]; free {
			r.inUse[port] = true
		}
	})
	return free
}

func (r *rig) Take(context.Context) (int32, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.next >= r.end {
		return 0, errors.New("no port is free")
	}
	r.inUse[r.next] = true
	r.next++
	return r.next - 1, nil
}

func (r *rig) Release(port int32) {
	for _, slice := range r.slices() {
		if portsOf(&slice).Has(port) {
			r.t.Errorf("the port %d is released while %s names it", port, slice.Name)
		}
	}
	r.locked(func() { delete(r.inUse, port) })
}

func (r *rig) slices() []discoveryv1.EndpointSlice {
	version := discoveryv1.SchemeGroupVersion
	list, _ := r.client.Tracker().List(version.WithResource("endpointslices"), version.WithKind("EndpointSlice"), "")
	return list.(*discoveryv1.EndpointSliceList).Items
}

// put makes or replaces an object.
func (r *rig) put(resource string, object runtime.Object) {
	r.t.Helper()
	tracker, namespace := r.client.Tracker(), object.(metav1.Object).GetNamespace()
	if tracker.Update(resourceOf(resource), object, namespace) != nil {
		must(r.t, tracker.Create(resourceOf(resource), object, namespace))
	}
}

func (r *rig) remove(resource, name string) {
	r.t.Helper()
	must(r.t, r.client.Tracker().Delete(resourceOf(resource), "shop", name))
}

func resourceOf(resource string) schema.GroupVersionResource {
	groups := map[string]string{"endpointslices": "discovery.k8s.io", "networkpolicies": "networking.k8s.io"}
	return schema.GroupVersionResource{Group: groups[resource], Version: "v1", Resource: resource}
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// expect compares, a second later, each slice's Service, address, state and where its ports lead.
func (r *rig) expect(when string, want ...string) {
	r.t.Helper()
	pass(time.Second)
	var got []string
	for _, slice := range r.slices() {
		e := slice.Endpoints[0]
		words := []string{slice.Labels[discoveryv1.LabelServiceName], e.Addresses[0] + word(*e.Conditions.Ready, " ready") + word(*e.Conditions.Terminating, " terminating")}
		for _, port := range slice.Ports {
			r.locked(func() { words = append(words, fmt.Sprintf("%d>%s", *port.Port, r.listening[*port.Port])) })
		}
		got = append(got, strings.Join(words, " "))
	}
	slices.Sort(got)
	equal(r.t, "slices "+when, want, got)
}

func (r *rig) expectPorts(when string, listening, inUse []int32) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	equal(r.t, "listeners "+when, listening, slices.Sorted(maps.Keys(r.listening)))
	equal(r.t, "ports in use "+when, inUse, slices.Sorted(maps.Keys(r.inUse)))
}

func (r *rig) expectEvents(want ...string) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range want {
		want[i] = "vkubelet-gateway: " + want[i]
	}
	equal(r.t, "events", want, r.events)
}

func (r *rig) expectWrites(want int) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	equal(r.t, "writes", want, r.writes)
}
