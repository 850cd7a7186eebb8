package pods

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/provider"
)

// backend is a provider whose pods run until a test ends them. It outlives controllers.
type backend struct {
	provider.Provider

	mu   sync.Mutex
	runs map[types.UID]*run
	// err fails every Sync, and starting keeps pods settling.
	err      error
	starting bool
	// stuck keeps resizes from being applied, with resizeError as the reason.
	stuck       bool
	resizeError string
}

type run struct {
	pod    *v1.Pod
	status provider.Status
	stopBy time.Time
	// ending says that the pod has begun to end by itself.
	ending bool
	// given is the first container's resources in the last Sync.
	given v1.ResourceRequirements
}

// Check refuses a runtime class.
func (*backend) Check(pod *v1.Pod) error {
	if pod.Spec.RuntimeClassName != nil {
		return unsupported()
	}
	return nil
}

func unsupported() error {
	return &provider.Rejection{Reason: provider.ReasonUnsupportedField, Message: "spec.runtimeClassName"}
}

func (b *backend) List(context.Context) ([]types.UID, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Keys(b.runs)), nil
}

func (b *backend) KnownPods() (known []provider.KnownPod) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, r := range b.runs {
		known = append(known, provider.KnownPod{Pod: r.pod, Status: r.status, Terminating: r.ending || !r.stopBy.IsZero()})
	}
	return known
}

func (*backend) Reconnected() {}

func (b *backend) Sync(_ context.Context, pod *v1.Pod, _ provider.Inputs) (provider.Status, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.err != nil:
		return provider.Status{}, b.err
	case b.starting:
		return provider.Status{Phase: v1.PodPending, Settling: true}, nil
	case b.runs[pod.UID] == nil:
		b.runs[pod.UID] = &run{pod: pod, status: provider.Status{
			Phase: v1.PodRunning, SandboxReady: true, PodIPs: []string{"10.1.0.1"}, Containers: list(readyStatus()),
		}}
	}
	r := b.runs[pod.UID]
	r.given, r.status.ResizeError = pod.Spec.Containers[0].Resources, b.resizeError
	if len(r.given.Requests) > 0 {
		r.status.Containers = slices.Clone(r.status.Containers)
		main := &r.status.Containers[0]
		if main.AllocatedResources = r.given.Requests; !b.stuck {
			main.Resources = r.given.DeepCopy()
		}
	}
	return r.status, nil
}

func (b *backend) Stop(_ context.Context, pod *v1.Pod, by time.Time) (provider.Status, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	r := b.runs[pod.UID]
	if r == nil {
		return provider.Status{Phase: v1.PodFailed}, nil
	}
	r.stopBy, r.status.Settling = by, true
	return r.status, nil
}

func (b *backend) Remove(_ context.Context, uid types.UID) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.runs, uid)
	return nil
}

type noInputs struct{}

func (noInputs) For(*v1.Pod) provider.Inputs { return nil }
func (noInputs) Release(types.UID)           {}

// rig is a node with room for one pod, on a fake clock. Each of its actions
// returns once the controller has nothing more to do at that instant.
type rig struct {
	*testing.T
	server    *server
	backend   *backend
	namespace string
	// skips and awaitsRoom are options of the next agent.
	skips, awaitsRoom, standalone, afterOutage bool
	// files holds the static pods. It is nil for a provider that is not HostLocal.
	files      atomic.Pointer[[]*v1.Pod]
	controller *Controller
	stopAgent  func()
	// node is the watch's copy, and serverNode the server's; nil if that is away.
	node, serverNode atomic.Pointer[v1.Node]
	// clockOffset is how far the agent's clock is ahead of the server's.
	clockOffset atomic.Int64

	mu     sync.Mutex
	events []string
}

func withRig(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, server: newServer(), backend: &backend{runs: map[types.UID]*run{}}}
		r.node.Store(&v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node", UID: "node-uid"}, Status: v1.NodeStatus{
			Allocatable: v1.ResourceList{v1.ResourcePods: resource.MustParse("1")},
			Addresses:   []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: "10.0.0.1"}},
		}})
		r.serverNode.Store(r.node.Load())
		r.startAgent()
		defer func() { r.stopAgent() }()
		test(r)
	})
}

func (r *rig) startAgent() { r.prepareAgent()() }

// prepareAgent takes a controller as far as Adopt, and returns what makes it the agent's.
func (r *rig) prepareAgent() (run func()) {
	options := Options{
		Client: r.server, NodeNames: []string{"node"}, Namespace: r.namespace, Workers: 2, Resync: time.Minute,
		SkipDaemonPods: r.skips, AwaitRoom: r.awaitsRoom, Taint: v1.Taint{Key: "example.com/virtual"},
		Node: func(string) *v1.Node { return r.node.Load() }, RereadNode: r.rereadNode, Inputs: noInputs{}, Log: slog.New(slog.NewTextHandler(r.Output(), nil)),
		Event: func(event provider.Event) {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.events = append(r.events, event.Reason)
		},
		AfterOutage: func() bool { return r.afterOutage },
	}
	if r.standalone {
		options.Client, options.RereadNode = nil, nil
	}
	if r.files.Load() != nil {
		options.StaticPods = func() []*v1.Pod { return *r.files.Load() }
	}
	c := New(options)
	c.wallClock = func() time.Time { return time.Now().Add(time.Duration(r.clockOffset.Load())) }
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { r.check(c.Watch(ctx)) })
	for synctest.Wait(); !c.HasSynced(); {
		r.pass(time.Millisecond)
	}
	r.check(c.Adopt(ctx, r.backend))
	return func() {
		r.controller, r.stopAgent = c, func() { cancel(); running.Wait() }
		running.Go(func() { r.check(c.Run(ctx)) })
		synctest.Wait()
	}
}

func (r *rig) rereadNode(context.Context, string) (*v1.Node, error) {
	if node := r.serverNode.Load(); node != nil {
		return node, nil
	}
	return nil, errors.New("connection refused")
}

func (r *rig) changeNode(change func(*v1.Node)) {
	node := r.node.Load().DeepCopy()
	change(node)
	r.node.Store(node)
	r.serverNode.Store(node)
	r.controller.NodeChanged("node")
	synctest.Wait()
}

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Error(err)
	}
}

func (r *rig) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (r *rig) stepClock(by time.Duration) { r.clockOffset.Add(int64(by)) }

func (r *rig) put(pod *v1.Pod) {
	r.server.mu.Lock()
	r.check(r.server.put(pod))
	r.server.mu.Unlock()
	synctest.Wait()
}

// create replaces any pod of the name in one step, as a gap in the watch makes it seem.
func (r *rig) create(name string, changes ...func(*v1.Pod)) types.UID {
	pod := newPod(name, changes...)
	r.put(pod)
	return pod.UID
}

func newPod(name string, changes ...func(*v1.Pod)) *v1.Pod {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: uuid.NewUUID(), Generation: 1, CreationTimestamp: metav1.Now()},
		Spec: v1.PodSpec{
			NodeName: "node", RestartPolicy: v1.RestartPolicyNever, TerminationGracePeriodSeconds: new(int64(30)),
			Containers: []v1.Container{{Name: "main", Image: "image"}},
		},
		Status: v1.PodStatus{Phase: v1.PodPending, QOSClass: v1.PodQOSBestEffort},
	}
	for _, change := range changes {
		change(pod)
	}
	return pod
}

func (r *rig) pod(name string) *v1.Pod { return r.server.get("default", name) }

func (r *rig) update(name string, change func(*v1.Pod)) {
	pod := r.pod(name)
	change(pod)
	r.put(pod)
}

// deleteIn marks the pod deleted by a server whose clock is far behind.
func (r *rig) deleteIn(name string, grace int64) {
	r.update(name, func(pod *v1.Pod) {
		pod.Generation++
		pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Unix(1, 0)), &grace
	})
}

func (r *rig) forceDelete(name string) {
	r.check(r.server.Tracker().Delete(v1.SchemeGroupVersion.WithResource("pods"), "default", name))
	synctest.Wait()
}

func (r *rig) setBackend(err error, starting bool) {
	r.backend.mu.Lock()
	defer r.backend.mu.Unlock()
	r.backend.err, r.backend.starting = err, starting
}

func (r *rig) exit(uid types.UID, code int32) {
	phase := v1.PodSucceeded
	if code != 0 {
		phase = v1.PodFailed
	}
	r.backend.mu.Lock()
	r.backend.runs[uid].status = provider.Status{Phase: phase, Containers: list(exitedStatus("main", code, time.Now()))}
	r.backend.mu.Unlock()
	r.controller.PodChanged(uid)
	synctest.Wait()
}

// fate is "absent", "running", "finished" or "stopping in 30s".
func (r *rig) fate(uid types.UID) string {
	r.backend.mu.Lock()
	defer r.backend.mu.Unlock()
	switch run := r.backend.runs[uid]; {
	case run == nil:
		return "absent"
	case run.status.Finished():
		return "finished"
	case run.stopBy.IsZero():
		return "running"
	default:
		return "stopping in " + time.Until(run.stopBy).Round(time.Second).String()
	}
}

// want checks a pod on both sides. The server's is "gone", or its phase and any reason.
func (r *rig) want(name, onServer string, uid types.UID, fate string) {
	r.Helper()
	got := "gone"
	if pod := r.pod(name); pod != nil {
		if got = string(pod.Status.Phase); pod.Status.Reason != "" {
			got += " " + pod.Status.Reason
		}
	}
	if got != onServer || r.fate(uid) != fate {
		r.Fatalf("pod %s is %q and its work %q, want %q and %q", name, got, r.fate(uid), onServer, fate)
	}
}

func (r *rig) wantEvents(want ...string) {
	r.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Equal(r.events, want) {
		r.Errorf("got events %q, want %q", r.events, want)
	}
}

func (r *rig) wantWrites(want int) {
	r.Helper()
	if got := r.server.writes(); len(got) != want {
		r.Fatalf("got %d status writes, want %d: %+v", len(got), want, got)
	}
}

func (r *rig) wantReady(pod *v1.Pod, want v1.ConditionStatus) {
	r.Helper()
	if got := conditionStatus(&pod.Status, v1.PodReady); got != want {
		r.Fatalf("pod %s has Ready=%s, want %s", pod.Name, got, want)
	}
}
