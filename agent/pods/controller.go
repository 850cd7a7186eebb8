// Package pods takes each pod of an agent through its life: admission, the
// provider's Sync and Stop, its status, and its deletion.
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

// Options configures a Controller. All but Namespace, Trim, AwaitRoom, SkipDaemonPods and Taint are required.
type Options struct {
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
	// Node returns the server's labels and taints with our allocatable,
	// addresses and conditions; never nil.
	Node func(name string) *v1.Node
	// RereadNode is Node, straight from the API server.
	RereadNode func(ctx context.Context, name string) (*v1.Node, error)
	Inputs     Inputs
	// Event must not block.
	Event func(provider.Event)
	Log   *slog.Logger
}

// Controller runs the pods of some nodes on one provider. Start Watch, wait for HasSynced, then
// call Adopt and Run.
type Controller struct {
	opts     Options
	api      *podsync.Syncer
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
		opts:     opts,
		nodes:    map[string]*nodeState{},
		queue:    workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[types.UID](firstRetry, lastRetry)),
		tracer:   otel.Tracer("vkubelet"),
		pods:     map[types.UID]*podState{},
		progress: progress{busy: map[types.UID]time.Time{}},

		wallClock: time.Now,
	}
	for _, name := range append([]string{""}, opts.NodeNames...) {
		c.nodes[name] = &nodeState{ledger: admission.NewLedger(), waiting: sets.New[types.UID]()}
	}
	var err error
	if c.metrics, err = newInstruments(otel.Meter("vkubelet")); err != nil {
		otel.Handle(err)
	}
	c.api = podsync.New(podsync.Options{
		Client:    opts.Client,
		Nodes:     sets.New(opts.NodeNames...),
		Trim:      opts.Trim,
		Namespace: opts.Namespace,
		Handler:   podsync.Handler{Updated: c.updated, Gone: c.gone, Flushed: c.PodChanged, Written: c.written, StartSpan: c.startSpan},
		Log:       opts.Log,
	})
	return c
}

// Watch follows the node's pods on the API server until ctx ends.
func (c *Controller) Watch(ctx context.Context) error { return c.api.Watch(ctx) }

// HasSynced reports whether Watch has delivered every pod that existed at its start.
func (c *Controller) HasSynced() bool { return c.api.HasSynced() }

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
func (c *Controller) Pods() []*v1.Pod { return c.api.Pods() }

// Pod returns one of Pods.
func (c *Controller) Pod(namespace, name string) (*v1.Pod, bool) { return c.api.Pod(namespace, name) }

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
	c.admitInOrder(ctx)
	c.progress.setRunning(true)

	var running sync.WaitGroup
	running.Go(func() { c.api.Run(ctx) })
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

func (c *Controller) updated(old, pod *v1.Pod) {
	c.mu.Lock()
	t := c.pods[pod.UID]
	if t == nil {
		t = &podState{startup: startup{seenAt: time.Now()}}
		c.pods[pod.UID] = t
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
