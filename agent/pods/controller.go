// Package pods takes each pod of an agent through its life: admission, the
// provider's Sync and Stop, its status, and its deletion. Pods come from the API
// server, from static pods' files, or from what was last known of the API server's.
package pods

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/trace"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/util/workqueue"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

const firstRetry, lastRetry = 50 * time.Millisecond, 30 * time.Second

// Inputs resolves what each pod takes from the cluster, such as Secrets and tokens.
type Inputs interface {
	// For is called before each Sync, with the pod as it is then.
	For(pod *v1.Pod) provider.Inputs
	// Release is called once nothing of the pod runs, whether For was or not.
	Release(uid types.UID)
}

// Options configures a Controller. NodeNames, Workers, Resync, Node, Inputs, Event and Log are required.
type Options struct {
	// Client is nil for a standalone controller, which runs static and last known pods.
	Client    podsync.Client
	NodeNames []string
	// Namespace narrows the pods served; empty means all.
	Namespace string
	// Trim drops from a pod what the provider will not read.
	Trim func(*v1.Pod)
	// Workers is the most provider calls made at once.
	Workers int
	// Resync is how often to look for orphans, and to retry pods that wait for admission.
	Resync time.Duration
	// AwaitRoom has a pod that does not fit wait rather than fail, for a node whose
	// allocatable resources shrink when others use its backend.
	AwaitRoom bool
	// SkipDaemonPods shows a refused DaemonSet pod as skipped if it came by a blanket
	// toleration. One that names Taint was meant to run here.
	SkipDaemonPods bool
	Taint          v1.Taint
	// WithholdIPs shows the addresses of the API server's pods as unrouted ones, so that Services reach the pods through the gateway.
	WithholdIPs bool
	// Node returns the server's labels and taints with our allocatable,
	// addresses and conditions; never nil.
	Node func(name string) *v1.Node
	// RereadNode is Node, straight from the API server. It is required with a Client.
	RereadNode func(ctx context.Context, name string) (*v1.Node, error)
	// StaticPods returns the pods of the files, and must not block. It is nil unless the provider
	// is HostLocal. With a Client, they get mirror pods, and other mirror pods are deleted.
	StaticPods func() []*v1.Pod
	// AfterOutage reports whether the agent has run without the API server. Pods that left
	// it meanwhile then get their own grace period. It may be nil.
	AfterOutage func() bool
	Inputs      Inputs
	// Event must not block.
	Event func(provider.Event)
	Log   *slog.Logger
}

// Controller runs the pods of some nodes on one provider. Start Watch, wait for HasSynced, then
// call Adopt and Run. Another Controller may use the provider until Run is called.
type Controller struct {
	opts Options
	// api is nil in a standalone controller, and lastKnown is empty in any other.
	api       *podsync.Syncer
	lastKnown *lastKnownPods
	static    *staticPods
	// sources come in the order in which they are asked for a name.
	sources  []source
	nodes    map[string]*nodeState
	queue    workqueue.TypedRateLimitingInterface[types.UID]
	provider provider.Provider
	progress progress
	tracer   trace.Tracer
	metrics  instruments
	// wallClock is for times in a pod's status. It can step.
	wallClock func() time.Time

	mu   sync.Mutex
	pods map[types.UID]*podState
	// departed holds the provider's records of the pods that the watch lacks, until the API server confirms that they are gone.
	departed map[types.UID]*v1.Pod
}

// nodeState is what the pods of one node share.
type nodeState struct {
	ledger *admission.Ledger
	// waiting holds the pods that wait for admission, or for resources to resize. Controller.mu guards it.
	waiting sets.Set[types.UID]
}

// nodeOf returns an empty node for an orphan, whose own is unknown.
func (c *Controller) nodeOf(pod *v1.Pod) *nodeState { return c.nodes[pod.Spec.NodeName] }

// New returns a Controller that has yet to start.
func New(opts Options) *Controller {
	c := &Controller{
		opts:      opts,
		nodes:     map[string]*nodeState{},
		queue:     workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[types.UID](firstRetry, lastRetry)),
		tracer:    otel.Tracer("vkubelet"),
		pods:      map[types.UID]*podState{},
		departed:  map[types.UID]*v1.Pod{},
		lastKnown: &lastKnownPods{},
		progress:  progress{busy: map[types.UID]time.Time{}},

		wallClock: time.Now,
	}
	for _, name := range append([]string{""}, opts.NodeNames...) {
		c.nodes[name] = &nodeState{ledger: admission.NewLedger(), waiting: sets.New[types.UID]()}
	}
	var err error
	if c.metrics, err = newInstruments(otel.Meter("vkubelet"), otel.Meter("kubelet")); err != nil {
		otel.Handle(err)
	}
	c.static = &staticPods{c: c, changed: kube.NewSignal()}
	if opts.Client == nil {
		c.sources = []source{c.lastKnown, c.static}
		return c
	}
	apiOptions := podsync.Options{
		Client:    opts.Client,
		Nodes:     sets.New(opts.NodeNames...),
		Trim:      opts.Trim,
		Namespace: opts.Namespace,
		Handler:   podsync.Handler{Updated: c.updated, Gone: c.gone, Flushed: c.PodChanged, Written: c.written, StartSpan: c.startSpan},
		Log:       opts.Log,
	}
	if opts.StaticPods != nil {
		apiOptions.MirrorOwner = opts.Node
	}
	c.api = podsync.New(apiOptions)
	c.static.mirrors = c.api.Mirrors()
	// The API server asks for the logs of its own pod, even if a static pod has the same name.
	c.sources = []source{c.api, c.static}
	return c
}

// Watch follows the node's pods on the API server until ctx ends. A standalone controller has none.
func (c *Controller) Watch(ctx context.Context) error {
	if c.api == nil {
		return nil
	}
	return c.api.Watch(ctx)
}

// HasSynced reports whether Watch has delivered every pod that existed at its start.
func (c *Controller) HasSynced() bool { return c.api == nil || c.api.HasSynced() }

// PodChanged queues a pod. It never blocks.
func (c *Controller) PodChanged(uid types.UID) { c.queue.Add(uid) }

// NodeChanged queues the pods that wait for resources on a node, without waiting
// for the next resync. It never blocks.
func (c *Controller) NodeChanged(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for uid := range c.nodes[name].waiting {
		c.queue.Add(uid)
	}
}

// Pods returns the node's pods with their freshest status. They must not be modified.
func (c *Controller) Pods() []*v1.Pod {
	var pods []*v1.Pod
	for _, from := range c.sources {
		pods = append(pods, from.Pods()...)
	}
	return pods
}

// Pod returns one of Pods.
func (c *Controller) Pod(namespace, name string) (*v1.Pod, bool) {
	for _, from := range c.sources {
		if pod, found := from.Pod(namespace, name); found {
			return pod, true
		}
	}
	return nil, false
}

// ClusterPod returns one of Pods, if it comes from the API server.
func (c *Controller) ClusterPod(uid types.UID) (*v1.Pod, bool) {
	var seen *v1.Pod
	c.mu.Lock()
	if t := c.pods[uid]; t != nil {
		seen = t.observed.pod
	}
	c.mu.Unlock()
	if seen == nil || c.api == nil {
		return nil, false
	}
	pod, found := c.api.Pod(seen.Namespace, seen.Name)
	return pod, found && pod.UID == uid
}

// Run works on pods until ctx ends. Returning stops no pod.
func (c *Controller) Run(ctx context.Context) error {
	if c.provider == nil {
		return errors.New("the pod controller has adopted no provider")
	}
	observing, err := c.metrics.meter.RegisterCallback(c.observe, c.metrics.pods, c.metrics.queueDepth)
	if err != nil {
		return fmt.Errorf("measure pods: %w", err)
	}
	defer c.endTraces()
	c.adoptAgain(ctx)
	c.admitInOrder(ctx)
	c.progress.setRunning(true)

	var running sync.WaitGroup
	if c.api != nil {
		running.Go(func() { c.api.Run(ctx) })
	}
	running.Go(func() { c.static.run(ctx) })
	running.Go(func() { c.resync(ctx) })
	for range max(c.opts.Workers, 1) {
		running.Go(func() {
			for c.next(ctx) {
			}
		})
	}
	<-ctx.Done()
	c.progress.setRunning(false)
	c.queue.ShutDown()
	running.Wait()
	return observing.Unregister()
}

func (c *Controller) next(ctx context.Context) bool {
	uid, closed := c.queue.Get()
	if closed {
		return false
	}
	defer c.queue.Done(uid)
	if ctx.Err() != nil {
		return false
	}
	c.progress.begin(uid)
	defer c.progress.end(uid)
	if s, found := c.newPodSync(uid); found {
		if err := s.advance(ctx); err != nil {
			if ctx.Err() == nil {
				s.reportError(err)
				c.queue.AddRateLimited(uid)
			}
			return true
		}
		s.state.errorReported = false
	}
	c.queue.Forget(uid)
	return true
}

// add starts on a pod that comes from this host, unless its UID is in use. It calls
// record before a worker can take the pod. One that is inProvider is counted at once.
func (c *Controller) add(from source, pod *v1.Pod, inProvider bool, record func()) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pods[pod.UID] != nil {
		return false
	}
	c.pods[pod.UID] = &podState{source: from, observed: observedPod{pod: pod}, startup: startup{seenAt: time.Now()}, inProvider: inProvider}
	if inProvider {
		c.nodeOf(pod).ledger.Reserve(pod)
	}
	record()
	c.queue.Add(pod.UID)
	return true
}

// forget is for a pod of which nothing is left. A static pod may be waiting for its name or its UID.
func (c *Controller) forget(uid types.UID) {
	c.mu.Lock()
	delete(c.pods, uid)
	c.mu.Unlock()
	c.StaticPodsChanged()
}

func (c *Controller) updated(old, pod *v1.Pod) {
	c.mu.Lock()
	t := c.pods[pod.UID]
	if t == nil {
		t = &podState{source: c.api, startup: startup{seenAt: time.Now()}}
		c.pods[pod.UID] = t
		c.keepDeparted(pod.UID)
	}
	t.observed.pod = pod
	c.mu.Unlock()
	if provider.IsTerminal(pod.Status.Phase) {
		c.nodeOf(pod).ledger.MarkLeaving(pod.UID)
	}
	if old == nil || needsSync(old, pod) {
		c.queue.Add(pod.UID)
	}
}

func (c *Controller) gone(pod *v1.Pod) {
	c.mu.Lock()
	if t := c.pods[pod.UID]; t != nil {
		t.observed.pod, t.observed.gone = pod, true
	}
	c.mu.Unlock()
	c.nodeOf(pod).ledger.MarkLeaving(pod.UID)
	c.queue.Add(pod.UID)
}

// needsSync reports whether an update is more than the echo of a status write.
// Acting on echoes would call the provider for nothing, and defeat the back-off.
func needsSync(old, pod *v1.Pod) bool {
	for _, gate := range pod.Spec.ReadinessGates {
		if conditionStatus(&old.Status, gate.ConditionType) != conditionStatus(&pod.Status, gate.ConditionType) {
			return true
		}
	}
	same := equality.Semantic.DeepEqual
	return old.Generation != pod.Generation ||
		provider.IsTerminal(old.Status.Phase) != provider.IsTerminal(pod.Status.Phase) ||
		!same(old.DeletionGracePeriodSeconds, pod.DeletionGracePeriodSeconds) ||
		!same(old.Labels, pod.Labels) || !same(old.Annotations, pod.Annotations) ||
		!same(old.OwnerReferences, pod.OwnerReferences) ||
		// Before Kubernetes 1.33, a pod had no generation to follow its spec.
		(pod.Generation == 0 && !same(&old.Spec, &pod.Spec))
}
