package services

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/policy"
)

const (
	workers               = 16
	firstRetry, lastRetry = 50 * time.Millisecond, 15 * time.Second
)

// Controller keeps the slices, and decides on exports.
type Controller struct {
	opts      Options
	caches    *caches
	listeners *listeners
	exports   *exports
	warner    *warner

	// queue holds the Services whose slices need a look. The work of the other two
	// calls no API, so a slow API server does not delay the cutting of a connection.
	queue        workqueue.TypedRateLimitingInterface[cache.ObjectName]
	exportQueue  workqueue.TypedInterface[cache.ObjectName]
	changedNodes workqueue.TypedInterface[string]

	leading, withdrawn atomic.Bool

	mu        sync.Mutex
	sliceSets map[cache.ObjectName]*sliceSet
}

// New sends nothing yet.
func New(opts Options) *Controller {
	c := &Controller{
		opts: opts, warner: newWarner(opts.Events), sliceSets: map[cache.ObjectName]*sliceSet{},
		queue:        workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](firstRetry, lastRetry)),
		exportQueue:  workqueue.NewTyped[cache.ObjectName](),
		changedNodes: workqueue.NewTyped[string](),
	}
	c.caches = newCaches(c)
	c.listeners = &listeners{nodes: opts.Nodes, pool: opts.Ports, lookUp: c.lookUp, holders: map[int32]int{}, pods: map[types.UID]*exposedPod{}}
	c.exports = newExports(c.caches, opts)
	return c
}

// Watch fills the caches, and blocks until ctx ends. It writes nothing, so a standby may call it.
func (c *Controller) Watch(ctx context.Context) { c.caches.run(ctx) }

// HasSynced reports whether the caches are full.
func (c *Controller) HasSynced() bool { return c.caches.hasSynced() }

// Run keeps the slices until ctx ends. The listeners stay open until Close.
func (c *Controller) Run(ctx context.Context) error {
	// Those that have slices come first, as they may name the last gateway's address.
	for _, key := range c.servicesWithSlices() {
		c.queue.Add(key)
	}
	for _, s := range c.caches.services.List() {
		c.serviceChanged(nil, s)
	}
	var running sync.WaitGroup
	for range workers {
		running.Go(func() { work(ctx, c.queue, func(key cache.ObjectName) { c.syncOrRetry(ctx, key) }) })
	}
	running.Go(func() { work(ctx, c.exportQueue, c.exports.review) })
	running.Go(func() { work(ctx, c.changedNodes, c.reviewNode) })
	<-ctx.Done()
	c.shutDownQueues()
	running.Wait()
	return nil
}

func work[Key comparable](ctx context.Context, queue workqueue.TypedInterface[Key], do func(Key)) {
	for {
		key, quit := queue.Get()
		if quit || ctx.Err() != nil {
			return
		}
		do(key)
		queue.Done(key)
	}
}

func (c *Controller) syncOrRetry(ctx context.Context, key cache.ObjectName) {
	if err := c.sync(ctx, key); err == nil {
		c.queue.Forget(key)
	} else if ctx.Err() == nil {
		if c.queue.NumRequeues(key) == 0 {
			c.opts.Log.Warn("cannot keep the EndpointSlices of a Service; retrying", "service", key.String(), "error", err)
		}
		c.queue.AddRateLimited(key)
	}
}

// NodeChanged says that the node's State may have changed. It never blocks, and may be called at any time.
func (c *Controller) NodeChanged(node string) {
	if c.leading.Load() {
		c.changedNodes.Add(node)
	}
}

// Withdraw marks every endpoint not ready, for good. It may be called during Run or after it.
func (c *Controller) Withdraw(ctx context.Context) {
	c.withdrawn.Store(true)
	// A sync may have to wait for one of Run's, which ctx does not end.
	result := make(chan error, 1)
	go func() {
		var syncs errgroup.Group
		syncs.SetLimit(workers)
		for _, key := range c.servicesWithSlices() {
			syncs.Go(func() error { return c.sync(ctx, key) })
		}
		result <- syncs.Wait()
	}()
	var err error
	select {
	case err = <-result:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		c.opts.Log.Warn("cannot withdraw all endpoints", "error", err)
	}
}

// Close closes the listeners, after Run.
func (c *Controller) Close() {
	c.shutDownQueues()
	c.listeners.close()
}

// Endpoints counts the slices, each of which has one endpoint.
func (c *Controller) Endpoints() (count int) {
	for _, slice := range c.caches.slices.List() {
		if !c.isOwnService(slice.service) {
			count++
		}
	}
	return count
}

func (c *Controller) shutDownQueues() {
	c.queue.ShutDown()
	c.exportQueue.ShutDown()
	c.changedNodes.ShutDown()
}

func (c *Controller) servicesWithSlices() []cache.ObjectName {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.sliceSets))
}

// isOwnService names the one whose slices lead to the nodes' kubelet APIs. Package server keeps those.
func (c *Controller) isOwnService(key cache.ObjectName) bool {
	return key == cache.NewObjectName(c.opts.Pod.Namespace, gateway.Name)
}

// lookUp says whether a pod may have listeners. It need not be in a Service: as
// elsewhere in Kubernetes, a pod that leaves one keeps its connections.
func (c *Controller) lookUp(uid types.UID) (p *pod, exposable bool) {
	p = c.caches.livePod(uid)
	return p, p != nil && !p.mirror && c.opts.Nodes.State(p.node).Member &&
		len(c.caches.policySet(p.namespace).Isolating(policy.Ingress, p.labels)) == 0
}

// versions returns those of an object's two that exist.
func versions[Kept any](before, after *Kept) []*Kept {
	return slices.DeleteFunc([]*Kept{before, after}, func(k *Kept) bool { return k == nil })
}

func (c *Controller) podChanged(before, after *pod) {
	if before != nil && after != nil && before.same(after) {
		return
	}
	for _, p := range versions(before, after) {
		if c.opts.Nodes.State(p.node).Member {
			c.listeners.reviewPod(p.uid)
			for _, key := range c.exports.usedBy(p.uid) {
				c.exportQueue.Add(key)
			}
		}
		if p.unrouted {
			for _, s := range c.caches.servicesIn(p.namespace) {
				if s.selects(p) {
					c.queue.Add(s.key())
				}
			}
		}
		for _, s := range c.caches.exportsIn(p.namespace) {
			if s.selects(p) {
				c.exports.forgetPods(s.key())
				c.exportQueue.Add(s.key())
			}
		}
		if p.namespace == c.opts.Pod.Namespace && p.name == c.opts.Pod.Name {
			c.reviewExports()
		}
	}
}

func (c *Controller) serviceChanged(before, after *service) {
	for _, s := range versions(before, after) {
		c.queue.Add(s.key())
		if s.scope != gateway.NotExported || s.scopeErr != nil {
			c.exports.forgetPods(s.key())
			c.exportQueue.Add(s.key())
		}
	}
}

func (c *Controller) sliceChanged(before, after *endpointSlice) {
	for _, slice := range versions(before, after) {
		c.queue.Add(slice.service)
	}
}

func (c *Controller) policyChanged(before, after *networkPolicy) {
	namespace := versions(before, after)[0].namespace
	c.listeners.reviewWhere(func(p *exposedPod) bool { return p.namespace == namespace })
	for _, s := range c.caches.servicesIn(namespace) {
		c.queue.Add(s.key())
	}
	c.reviewExports()
}

func (c *Controller) namespaceChanged(before, after *namespace) {
	if after != nil && (before == nil || before.labels != after.labels) {
		c.reviewExports()
	}
}

func (c *Controller) reviewExports() {
	for _, namespace := range c.caches.services.GetIndexer().ListIndexFuncValues(exportIndex) {
		for _, s := range c.caches.exportsIn(namespace) {
			c.exportQueue.Add(s.key())
		}
	}
}

func (c *Controller) reviewNode(node string) {
	c.listeners.reviewWhere(func(p *exposedPod) bool { return p.node == node })
	byNamespace := map[string][]*pod{}
	for _, p := range c.caches.unroutedOn(node) {
		byNamespace[p.namespace] = append(byNamespace[p.namespace], p)
	}
	for namespace, pods := range byNamespace {
		for _, s := range c.caches.servicesIn(namespace) {
			if slices.ContainsFunc(pods, s.selects) {
				c.serviceChanged(nil, s)
			}
		}
	}
}
