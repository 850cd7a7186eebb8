package cluster

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/keymutex"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	workers        = 32
	requestTimeout = 30 * time.Second
	// jobTimeout covers several requests, each of which may wait for all other workers' at the throttle's lowest rate.
	jobTimeout = 3 * time.Minute
	// openTimeout is how long Open waits to learn whether the remote cluster is there.
	openTimeout = 10 * time.Second
	// removeTimeout keeps a silent remote cluster from holding one of the agent's workers.
	removeTimeout           = 10 * time.Second
	firstRetry, lastRetry   = 20 * time.Millisecond, 10 * time.Second
	tombstoneLife, keyLocks = 10 * time.Minute, 256
)

// cluster is the provider.
type cluster struct {
	options   Options
	host      provider.Host
	owner     owner
	client    *client
	heartbeat *heartbeat
	queue     workqueue.TypedRateLimitingInterface[task]
	// objectLocks orders the writes to each mirror.
	objectLocks keymutex.KeyMutex
	// deleted holds the UIDs of the remote objects that Remove deleted, which a watch may yet tell of.
	deleted *utilcache.Expiring
	// replaced holds each mirrorVersion that we have tried to write over or delete, which a watch may yet show.
	replaced      *utilcache.Expiring
	refreshBudget *rate.Limiter
	meter         meter
	// disconnect ends the watches, which run from Open on.
	disconnect func()

	mu   sync.Mutex
	pods map[types.UID]*record
	// byRemote finds a record by its remote pod's UID.
	byRemote map[types.UID]*record
	// session is nil while the remote cluster is away or overloaded, and outage then says why.
	session *session
	outage  string
	// outageTold is false until an attempt to connect has failed.
	outageTold bool
	// heardUntil is when remote events last stopped being passed on.
	heardUntil time.Time
	platform   platform
	capacity   v1.ResourceList
	// balancer is nil unless Services are mirrored.
	balancer provider.MirrorObserver
}

func open(ctx context.Context, options Options, host provider.Host) (provider.Provider, error) {
	remote, err := options.client()
	if err != nil {
		return nil, err
	}
	c := &cluster{
		options: options, host: host, client: remote,
		heartbeat:     &heartbeat{client: remote},
		owner:         owner{cluster: host.ClusterID, node: host.NodeName},
		queue:         workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[task](firstRetry, lastRetry)),
		objectLocks:   keymutex.NewHashed(keyLocks),
		deleted:       utilcache.NewExpiring(),
		replaced:      utilcache.NewExpiring(),
		refreshBudget: rate.NewLimiter(refreshesPerSecond, refreshBurst),
		pods:          map[types.UID]*record{},
		byRemote:      map[types.UID]*record{},
		outage:        "the remote cluster at " + remote.config.Host + " has yet to answer",
		heardUntil:    time.Now(),
	}
	opening, settled := context.WithTimeout(ctx, openTimeout)
	defer settled()
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	var link sync.WaitGroup
	link.Go(func() { c.stayConnected(life, settled) })
	c.disconnect = func() { end(); link.Wait() }
	<-opening.Done()
	return c, nil
}

// Run implements provider.Provider.
func (c *cluster) Run(ctx context.Context) error {
	var running sync.WaitGroup
	for range workers {
		running.Go(func() { c.work(ctx) })
	}
	<-ctx.Done()
	c.disconnect()
	c.queue.ShutDown()
	running.Wait()
	return nil
}

// Check implements provider.Provider.
func (c *cluster) Check(pod *v1.Pod) error { return c.options.Check(pod) }

// CheckEphemeral implements provider.EphemeralChecker.
func (c *cluster) CheckEphemeral(pod *v1.Pod, index int) error {
	return c.options.checkEphemeral(pod, index)
}

// Node implements provider.Provider.
func (c *cluster) Node(context.Context) (provider.NodeInfo, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	shown := c.platform.orSelected(c.options.NodeSelector)
	return provider.NodeInfo{OS: shown.os, Architecture: shown.arch, Capacity: c.capacity.DeepCopy(), Unreachable: c.problem()}, nil
}

// List implements provider.Provider.
func (c *cluster) List(context.Context) ([]types.UID, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session == nil {
		return nil, c.unreachable()
	}
	for _, s := range c.session.spaces {
		if s.inherited && s.err != nil {
			return nil, fmt.Errorf("%w: %w", provider.ErrUnreachable, s.err)
		}
	}
	return slices.Collect(maps.Keys(c.pods)), nil
}

// unreachable needs the lock.
func (c *cluster) unreachable() error { return fmt.Errorf("%w: %s", provider.ErrUnreachable, c.outage) }

// problem tells of the outage, if there is one, and needs the lock.
func (c *cluster) problem() *provider.Problem {
	if c.session != nil {
		return nil
	}
	return &provider.Problem{Reason: reasonUnreachable, Message: c.outage}
}

// connected returns the session, or why there is none.
func (c *cluster) connected() (*session, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session == nil {
		return nil, c.unreachable()
	}
	return c.session, nil
}

// Sync implements provider.Provider.
func (c *cluster) Sync(_ context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	version := in.FilesVersion()
	c.mu.Lock()
	defer c.mu.Unlock()
	r := c.recordOf(pod.UID)
	if r.inputs != in || r.filesVersion != version || !sameWishes(r.home, pod) {
		r.inputs, r.filesVersion, r.stale, r.rejection = in, version, true, nil
		r.useHome(c.owner, pod)
		c.queue.Add(task{pod: pod.UID})
	}
	r.home = pod
	if r.rejection != nil {
		return provider.Status{}, r.rejection
	}
	return c.report(r), nil
}

// Stop implements provider.Provider.
func (c *cluster) Stop(_ context.Context, pod *v1.Pod, by time.Time) (provider.Status, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := c.recordOf(pod.UID)
	sooner := !r.stopping || by.Before(r.stopBy)
	if sooner {
		r.stopping, r.stopBy = true, by
	}
	if sooner || (r.home.DeletionTimestamp == nil) != (pod.DeletionTimestamp == nil) {
		c.queue.Add(task{pod: pod.UID})
	}
	r.home = pod
	// Whatever may be on its way to the remote cluster is still gated.
	if r.neverPlaced() && (pod.Name != "" || c.session != nil) {
		r.gone = true
	}
	return c.report(r), nil
}

// report needs the lock.
func (c *cluster) report(r *record) provider.Status {
	if r.ended() && r.endedByStop == nil {
		r.endedByStop, r.gone = new(r.stopping), true // no later news changes the verdict
	}
	status := r.status(r.home, ptr.Deref(r.endedByStop, r.stopping), cmp.Or(c.problem(), r.held))
	c.withholdAddresses(r, &status)
	if status.Finished() {
		return status
	}
	if r.resizeError != "" {
		status.ResizeError = r.resizeError
	}
	for i := range r.home.Spec.EphemeralContainers {
		container := asContainer(&r.home.Spec.EphemeralContainers[i])
		if err := c.options.checkEphemeral(r.home, i); err != nil && statusNamed(status.EphemeralContainers, container.Name) == nil {
			status.EphemeralContainers = append(status.EphemeralContainers,
				waitingStatus(container, v1.ContainerStateWaiting{Reason: reasonConfigError, Message: err.Error()}))
		}
	}
	return status
}
