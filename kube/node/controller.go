// Package node registers the agent's Nodes and keeps them and their Leases up to date.
package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	// The kubelet's timings, which the node controller's defaults assume.
	heartbeatPeriod       = 10 * time.Second
	leaseDuration         = 40 * time.Second
	statusPeriodWithLease = 5 * time.Minute

	// describeTimeout keeps a stuck provider from stopping the heartbeat.
	describeTimeout = 5 * time.Second
	// minWriteInterval bounds the rate of writes when something keeps undoing them.
	minWriteInterval = 100 * time.Millisecond
)

// Client has the API groups of the Node and its Lease.
type Client interface {
	kube.CoreClient
	CoordinationV1() coordinationv1client.CoordinationV1Interface
}

// Options configure a Controller.
type Options struct {
	Settings
	// Client's requests must have a time limit.
	Client Client
	// Lease is false to heartbeat through the Node's status alone.
	Lease bool
	// Event records an event about the Node, and never blocks.
	Event func(eventType, reason, message string)
	// Changed is called, with no lock held, when Node has other labels, taints, pod
	// CIDRs, resources or pressure. It never blocks.
	Changed func()
	// Reconnected is called when the API server takes a heartbeat again. It never blocks, and may be nil.
	Reconnected func()
	// Registered is called when a Node object first has the agent's fields. It never blocks, and may be nil.
	Registered func()
	// CSIChanged is called when the CSINode should change. It never blocks, and may be nil.
	CSIChanged func(CSIState)
	Log        *slog.Logger
}

// Describer is the part of a provider that a Controller needs.
type Describer interface {
	Node(ctx context.Context) (provider.NodeInfo, error)
}

// Controller serves one Node. Feed Observe from a watch, then call Claim,
// Describe, Register and Run, in this order. The other methods may be called at
// any time, and only Reread and Flush block.
type Controller struct {
	opts Options
	wake kube.Signal
	// infoStale asks for another call of the provider.
	infoStale atomic.Bool
	// disconnected is set from a failed heartbeat until the Node has been read again. The
	// node controller may have marked it meanwhile, and the watch is slow to return.
	disconnected atomic.Bool
	view         atomic.Pointer[v1.Node]
	// reconciled is the server's Node as the last reconcile left it.
	reconciled atomic.Pointer[v1.Node]
	progress   progress

	mu          sync.Mutex
	description description
	described   bool
	// watched is the watch's copy, which may lag behind the agent's own writes.
	watched *v1.Node
	// nextObserved, unless nil, is closed when watched changes.
	nextObserved chan struct{}
	// flushes has a channel for each call of Flush that waits.
	flushes sets.Set[chan struct{}]

	// The rest belongs to the goroutine that writes.
	provider     Describer
	uid          types.UID
	heartbeatDue time.Time
	taintWarning string
	features     lastFeatures
	// These two are what reportDrivers said last.
	csiState       CSIState
	driverRefusals []string
	// interrupted says that a heartbeat has failed since the last reconcile that succeeded.
	interrupted bool
}

// New makes a Controller.
func New(opts Options) *Controller {
	return &Controller{opts: opts, wake: kube.NewSignal(), description: description{Settings: opts.Settings}, flushes: sets.New[chan struct{}]()}
}

// Observe takes the API server's copy of the Node, or nil once it is deleted.
func (c *Controller) Observe(node *v1.Node) {
	c.update(func() {
		if !slices.Equal(podCIDRs(c.watched), podCIDRs(node)) {
			c.infoStale.Store(true)
		}
		c.watched = node
		if c.nextObserved != nil {
			close(c.nextObserved)
			c.nextObserved = nil
		}
	})
	c.wake.Notify()
}

// ProviderChanged asks for the provider's description to be read again.
func (c *Controller) ProviderChanged() {
	c.infoStale.Store(true)
	c.wake.Notify()
}

// Node returns the server's Node with the agent's fields as they should be, or
// nil before Describe. It is shared, and must not be modified.
func (c *Controller) Node() *v1.Node { return c.view.Load() }

// Reread is Node, but from the API server rather than the watch, and waits for it.
func (c *Controller) Reread(ctx context.Context) (*v1.Node, error) {
	server, err := c.get(ctx)
	if err != nil {
		return nil, err
	}
	d, _ := c.snapshot()
	return d.compose(server, time.Now()), nil
}

// PodCIDRs returns the ranges that the server's Node has for its pods.
func (c *Controller) PodCIDRs() []string {
	_, watched := c.snapshot()
	return slices.Clone(podCIDRs(watched))
}

func podCIDRs(node *v1.Node) []string {
	if node == nil {
		return nil
	}
	return node.Spec.PodCIDRs
}

// ReachesClusterIPs reports whether the provider's pods reach Service addresses.
func (c *Controller) ReachesClusterIPs() bool {
	d, _ := c.snapshot()
	return d.info.ReachesClusterIPs
}

// CheckReady returns nil if the API server was last seen to hold the Node as Ready.
func (c *Controller) CheckReady() error {
	switch ready := findCondition(c.reconciled.Load(), v1.NodeReady); {
	case ready == nil:
		return errors.New("the Node is not registered")
	case ready.Status != v1.ConditionTrue:
		return fmt.Errorf("the Node is not Ready: %s", ready.Message)
	}
	return nil
}

// Describe waits for the provider's first description.
func (c *Controller) Describe(ctx context.Context, p Describer) error {
	c.provider = p
	if expecter, ok := p.(provider.DeviceExpecter); ok {
		_, watched := c.snapshot()
		expecter.ExpectDevices(listedDevices(watched))
	}
	c.update(func() { c.description.awaitedDrivers = listedDrivers(c.watched) })
	return kube.Await(ctx, c.opts.Log, "the provider to describe the node", c.readProvider)
}

// Register creates the Node, or adopts the one that Claim found, with port as
// that of the kubelet API.
func (c *Controller) Register(ctx context.Context, port int32) error {
	c.update(func() { c.description.port = port })
	c.opts.Event(v1.EventTypeNormal, "Starting", "Starting kubelet.")
	return kube.Await(ctx, c.opts.Log, "the API server to accept the Node", c.reconcile)
}

// Run repairs the Node and heartbeats until ctx ends. It returns an error only
// when something else has taken the Node over: the agent must then stop.
func (c *Controller) Run(ctx context.Context) error {
	lease := leaseRunner{progress: &c.progress}
	defer lease.stop()
	c.expireAwaitedDrivers(ctx)
	for {
		if c.opts.Lease {
			lease.follow(ctx, c.opts, c.uid, c.heartbeatFailed)
		}
		if !kube.Sleep(ctx, minWriteInterval) {
			return nil
		}
		next := time.Until(c.heartbeatDue)
		if c.infoStale.Load() {
			next = min(next, heartbeatPeriod)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-c.wake:
		case <-time.After(next):
			c.infoStale.Store(true)
		}

		var flushes []chan struct{}
		if c.infoStale.Swap(false) {
			flushes = c.pendingFlushes()
			if err := c.readProvider(ctx); err != nil && ctx.Err() == nil {
				c.opts.Log.Warn("the Node keeps its last description", "error", err)
				c.infoStale.Store(true)
				flushes = nil
			}
		}
		err := kube.Await(ctx, c.opts.Log, "the API server to accept the Node's status", c.reconcile)
		if err == nil {
			c.endFlushes(flushes)
		} else if ctx.Err() == nil {
			return err
		}
	}
}

func (c *Controller) heartbeatFailed() {
	c.disconnected.Store(true)
	c.wake.Notify()
}

func (c *Controller) readProvider(ctx context.Context) error {
	defer c.progress.step()()
	info, err := c.opts.askProvider(ctx, c.provider)
	if err != nil {
		return err
	}
	c.update(func() {
		c.description.info, c.described = info, true
		c.description.awaitedDrivers = stillAwaited(c.description.awaitedDrivers, info.Storage)
	})
	return nil
}

func (s Settings) askProvider(ctx context.Context, p Describer) (provider.NodeInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	info, err := p.Node(ctx)
	if err != nil {
		return info, fmt.Errorf("provider %s: %w", s.Provider, err)
	}
	return info, nil
}

func (c *Controller) scheduleHeartbeat() {
	period := heartbeatPeriod
	if c.opts.Lease {
		period = statusPeriodWithLease
	}
	c.heartbeatDue = time.Now().Add(wait.Jitter(period, 0.04))
}

// update recomputes what Node returns at once, so that admission does not check
// a pod against old labels while a write is under way.
func (c *Controller) update(change func()) {
	c.mu.Lock()
	change()
	var before, after *v1.Node
	if c.described {
		after = c.description.compose(c.watched, time.Now())
		before = c.view.Swap(after)
	}
	c.mu.Unlock()

	same := equality.Semantic.DeepEqual
	if before != nil && (!same(before.Labels, after.Labels) || !same(before.Spec, after.Spec) ||
		!same(before.Status.Capacity, after.Status.Capacity) || !same(before.Status.Allocatable, after.Status.Allocatable) ||
		!slices.Equal(Pressure(before), Pressure(after))) {
		c.opts.Changed()
	}
}

func (c *Controller) snapshot() (description, *v1.Node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.description, c.watched
}
