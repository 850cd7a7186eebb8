package providertest

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/provider"
)

// waitTimeout bounds every wait. Only a failing test sees it run out.
const waitTimeout = 30 * time.Second

// DefaultPodCIDR is the Node's range until SetPodCIDRs is called.
const DefaultPodCIDR = "10.244.7.0/24"

// Agent calls one provider as the real agent would. It calls Sync or Stop again
// only when the provider asks, so a missing notification fails the test.
//
// Its methods, and those of its pods, belong to the test's goroutine. When the
// test ends, it stops and removes the pods and closes the provider.
type Agent struct {
	// Provider is the one that is open now.
	Provider provider.Provider
	// Host is the same for each opening.
	Host provider.Host
	// Journal is the Host's. The pods that the provider is given show what it holds.
	Journal *Journal

	t        testing.TB
	open     provider.Open
	observer *observer
	pods     []*Pod
	podCIDRs atomic.Pointer[[]string]
	// close ends the provider's Run; nil while no provider is open.
	close func()
}

// NewAgent opens a provider on a new state directory.
func NewAgent(t testing.TB, open provider.Open) *Agent {
	t.Helper()
	exitIfRunAsCommand()
	a := &Agent{Journal: &Journal{}, t: t, open: open, observer: &observer{changes: map[types.UID]chan struct{}{}}}
	a.podCIDRs.Store(&[]string{DefaultPodCIDR})
	a.Host = provider.Host{
		NodeName:  "test-node",
		ClusterID: string(uuid.NewUUID()),
		Journal:   a.Journal,
		NodeIPs:   func() []string { return []string{"127.0.0.1"} },
		PodCIDRs:  func() []string { return slices.Clone(*a.podCIDRs.Load()) },
		Pods:      func() []*v1.Pod { return nil },
		Services:  func() []*v1.Service { return nil },
		StateDir:  stateDir(t),
		Log:       slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelDebug})),
		Observer:  a.observer,
	}
	a.Reopen()
	t.Cleanup(func() {
		defer a.Close()
		if a.close == nil {
			a.Reopen()
		}
		for _, pod := range a.pods {
			if !pod.removed {
				pod.Stop(0)
				pod.AwaitFinished()
				pod.Remove()
			}
		}
	})
	return a
}

// stateDir differs from t.TempDir in that other users can pass through it, as
// pods may run under them, and in being short enough to hold a Unix socket.
func stateDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "vk")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := os.RemoveAll(dir); err != nil {
			t.Errorf("remove the state directory: %v", err)
		}
	})
	if err := os.Chmod(dir, 0o711); err != nil {
		t.Fatal(err)
	}
	return dir
}

// Close ends the provider's Run, as when the agent exits.
func (a *Agent) Close() {
	if end := a.close; end != nil {
		a.close = nil
		end()
	}
}

// Reopen replaces the provider by a new one on the same state directory, as when
// the agent restarts. It makes no call about any pod: Await does that.
func (a *Agent) Reopen() {
	a.t.Helper()
	a.Close()
	opening, opened := context.WithTimeout(context.Background(), waitTimeout)
	p, err := a.open(opening, a.Host)
	opened()
	if err != nil {
		a.t.Fatalf("Open: %v", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	returned := make(chan error, 1)
	go func() { returned <- p.Run(ctx) }()
	a.Provider = p
	a.close = func() {
		cancel()
		select {
		case err := <-returned:
			if err != nil && !errors.Is(err, context.Canceled) {
				a.t.Errorf("Run: %v", err)
			}
		case <-time.After(waitTimeout):
			a.t.Error("Run must return when its context ends")
		}
	}
	for _, pod := range a.pods {
		pod.outdated = true
	}
}

// SetPodCIDRs gives the Node other ranges, and returns the provider's answer to
// the call of Node that follows.
func (a *Agent) SetPodCIDRs(cidrs ...string) provider.NodeInfo {
	a.t.Helper()
	a.podCIDRs.Store(&cidrs)
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	info, err := a.Provider.Node(ctx)
	if err != nil {
		a.t.Fatalf("Node: %v", err)
	}
	return info
}

// Add makes the pod known to the Agent, with the API server's defaults filled
// in, but not yet to the provider. Set its Inputs, then Sync or Await it.
func (a *Agent) Add(spec *v1.Pod) *Pod {
	spec = withDefaults(spec, a.Host)
	pod := &Pod{Spec: spec, agent: a, outdated: true}
	pod.Inputs = &Inputs{
		changed: func() { a.observer.PodChanged(spec.UID) }, pod: spec,
		configMaps: map[string]*v1.ConfigMap{}, secrets: map[string]*v1.Secret{},
	}
	a.pods = append(a.pods, pod)
	return pod
}

// Start adds the pod, and has the provider check and sync it once.
func (a *Agent) Start(spec *v1.Pod) *Pod {
	a.t.Helper()
	pod := a.Add(spec)
	if err := a.Provider.Check(pod.Spec); err != nil {
		a.t.Fatalf("Check refused pod %s: %v", pod.Spec.Name, err)
	}
	pod.Sync()
	return pod
}

// List returns what the provider lists.
func (a *Agent) List() []types.UID {
	a.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	uids, err := a.Provider.List(ctx)
	if err != nil {
		a.t.Fatalf("List: %v", err)
	}
	return uids
}

// Events returns the events so far, oldest first.
func (a *Agent) Events() []provider.Event {
	a.observer.mu.Lock()
	defer a.observer.mu.Unlock()
	return slices.Clone(a.observer.events)
}

type observer struct {
	mu      sync.Mutex
	changes map[types.UID]chan struct{}
	events  []provider.Event
}

// changed returns the channel that holds a pod's pending notification.
func (o *observer) changed(uid types.UID) chan struct{} {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.changes[uid] == nil {
		o.changes[uid] = make(chan struct{}, 1)
	}
	return o.changes[uid]
}

func (o *observer) PodChanged(uid types.UID) {
	select {
	case o.changed(uid) <- struct{}{}:
	default:
	}
}

func (*observer) NodeChanged() {}

func (o *observer) Event(event provider.Event) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.events = append(o.events, event)
}

// Journal is a provider.Journal in memory. Like the API server, it outlasts a reopening.
type Journal struct {
	mu      sync.Mutex
	entries map[types.UID]provider.Submission
	err     error
}

// SetError makes Swap fail and record nothing, or with nil work again.
func (j *Journal) SetError(err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.err = err
}

// Of returns what is recorded of a pod.
func (j *Journal) Of(uid types.UID) provider.Submission {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.entries[uid]
}

// Swap implements provider.Journal.
func (j *Journal) Swap(_ context.Context, pod *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.err != nil {
		return provider.Submission{}, j.err
	}
	if j.entries == nil {
		j.entries = map[types.UID]provider.Submission{}
	}
	if j.entries[pod.UID] == old {
		j.entries[pod.UID] = next
	}
	return j.entries[pod.UID], nil
}

// show puts the pod's entry in its status.
func (j *Journal) show(pod *v1.Pod) {
	if entry := j.Of(pod.UID); entry.Stage != "" {
		pod.Status.Conditions = append(slices.Clip(pod.Status.Conditions),
			v1.PodCondition{Type: provider.SubmittedCondition, Reason: string(entry.Stage), Message: entry.Detail})
	}
}
