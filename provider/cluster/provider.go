// Package cluster runs each pod as a pod of another Kubernetes cluster.
//
// The agent's cluster is called home, and the other one remote. Nothing is kept on
// disk: the remote objects' labels and the home pod's status hold all the state.
package cluster

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/keymutex"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/balancer"
	"github.com/vkubelet/vkubelet/provider/cluster/exports"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const (
	workers         = 32
	mirrorLockCount = 256
	requestTimeout  = 30 * time.Second
	// syncTimeout covers several requests, each of which may queue behind every other worker's at the client's lowest rate.
	syncTimeout = 3 * time.Minute
	// openTimeout is how long Open waits to learn whether the remote cluster is reachable.
	openTimeout = 10 * time.Second
	// removeTimeout keeps an unresponsive remote cluster from blocking one of the agent's workers.
	removeTimeout = 10 * time.Second
	// tombstoneTTL is how far a watch may lag behind our own writes.
	tombstoneTTL                 = 10 * time.Minute
	minRetryDelay, maxRetryDelay = 20 * time.Millisecond, 10 * time.Second
)

var _ provider.Balancer = (*cluster)(nil)

// cluster is the provider. It embeds the balancer to be a provider.Balancer too.
// The caller of a method whose name ends in Locked must hold mu.
type cluster struct {
	*balancer.Balancer
	settings *Settings
	host     provider.Host
	owner    remoteapi.Owner
	client   *remoteapi.Client
	exports  *exports.Controller
	queue    workqueue.TypedRateLimitingInterface[queueKey]
	// mirrorLocks serializes the writes to each mirror, which is the remote copy of a ConfigMap or a Secret.
	mirrorLocks keymutex.KeyMutex
	// These are tombstones for what we deleted or overwrote, and a lagging watch may still deliver:
	// the UIDs of objects, and mirrorVersions.
	deletedUIDs, replacedVersions *utilcache.Expiring
	refreshBudget                 *rate.Limiter
	usageMeter                    usageMeter
	// disconnect ends the watches, which run from Open on.
	disconnect func()

	mu                    sync.Mutex
	pods, podsByRemoteUID map[types.UID]*trackedPod
	// conn is nil while the remote cluster is unreachable or overloaded, and outage then says why.
	conn   *connection
	outage string
	// outageLogged is false until an attempt to connect has failed.
	outageLogged bool
	// eventsSeenUntil is when the forwarding of remote events last stopped. A new watch skips older ones.
	eventsSeenUntil time.Time
	platform        platform
	capacity        v1.ResourceList
}

func newCluster(settings *Settings, host provider.Host) (*cluster, error) {
	client, err := remoteapi.NewClient(settings.remote)
	if err != nil {
		return nil, err
	}
	c := &cluster{
		settings: settings, host: host, client: client,
		owner:            remoteapi.Owner{Cluster: host.ClusterID, Node: host.NodeName},
		queue:            workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[queueKey](minRetryDelay, maxRetryDelay)),
		mirrorLocks:      keymutex.NewHashed(mirrorLockCount),
		deletedUIDs:      utilcache.NewExpiring(),
		replacedVersions: utilcache.NewExpiring(),
		refreshBudget:    rate.NewLimiter(refreshesPerSecond, refreshBurst),
		pods:             map[types.UID]*trackedPod{},
		podsByRemoteUID:  map[types.UID]*trackedPod{},
		outage:           "the remote cluster at " + client.Config.Host + " has yet to answer",
		eventsSeenUntil:  time.Now(),
	}
	c.Balancer = &balancer.Balancer{
		Client: client, Owner: c.owner, Class: settings.LoadBalancerClass, Log: host.Log,
		Connection: c.connectionContext, EnsureNamespace: c.ensureNamespace,
	}
	c.exports = c.newExports()
	return c, nil
}

// Open implements provider.Settings. It succeeds while the remote cluster is unreachable.
func (s *Settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	c, err := newCluster(s, host)
	if err != nil {
		return nil, err
	}
	opening, settled := context.WithTimeout(ctx, openTimeout)
	defer settled()
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() { c.stayConnected(ctx, settled) })
	c.disconnect = func() { cancel(); running.Wait() }
	<-opening.Done()
	return c, nil
}

// Run implements provider.Provider.
func (c *cluster) Run(ctx context.Context) error {
	var running sync.WaitGroup
	for range workers {
		running.Go(func() { c.runWorker(ctx) })
	}
	running.Go(func() { c.exports.Run(ctx) })
	<-ctx.Done()
	c.disconnect()
	c.queue.ShutDown()
	running.Wait()
	return nil
}

// Node implements provider.Provider.
func (c *cluster) Node(context.Context) (provider.NodeInfo, error) {
	selector := c.nodeSelector()
	c.mu.Lock()
	defer c.mu.Unlock()
	info := provider.NodeInfo{OS: selector[v1.LabelOSStable], Architecture: selector[v1.LabelArchStable], Capacity: c.capacity.DeepCopy()}
	if c.conn == nil {
		info.Unreachable = &provider.Problem{Reason: reasonUnreachable, Message: c.outage}
	}
	return info, nil
}

// List implements provider.Provider.
func (c *cluster) List(context.Context) ([]types.UID, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.conn == nil {
		return nil, c.unreachableLocked()
	}
	for _, namespace := range c.conn.namespaces {
		if namespace.preexisting && namespace.err != nil {
			return nil, fmt.Errorf("%w: %w", provider.ErrUnreachable, namespace.err)
		}
	}
	return slices.Collect(maps.Keys(c.pods)), nil
}

// Sync implements provider.Provider.
func (c *cluster) Sync(_ context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	version := in.FilesVersion()
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.trackLocked(pod.UID)
	if p.inputs != in || p.filesVersion != version || !sameDesiredState(p.home, pod) {
		p.inputs, p.filesVersion = in, version
		p.lastSync.rejection = nil
		namespace := c.owner.Namespace(pod.Namespace)
		for _, ref := range referencesOf(pod) {
			p.mirrors.Insert(mirrorKey{ref.kind, namespace, mirrorName(*ref.name)})
		}
		c.resyncLocked(p)
	}
	c.advanceLocked(p, podEvent{kind: eventSync, pod: pod})
	if c.host.Exports != nil {
		c.exports.Resync() // a Sync is the only sign that the exports have changed
	}
	if p.lastSync.rejection != nil {
		return provider.Status{}, p.lastSync.rejection
	}
	return c.reportLocked(p), nil
}

// sameDesiredState reports whether two copies of a home pod differ in nothing that the remote pod follows.
func sameDesiredState(a, b *v1.Pod) bool {
	same := equality.Semantic.DeepEqual
	return same(a.Labels, b.Labels) && same(a.Annotations, b.Annotations) && same(&a.Spec, &b.Spec)
}

// Stop implements provider.Provider.
func (c *cluster) Stop(_ context.Context, pod *v1.Pod, by time.Time) (provider.Status, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.trackLocked(pod.UID)
	before := p.podLifecycle
	c.advanceLocked(p, podEvent{kind: eventStop, pod: pod, stopBy: by, connected: c.conn != nil})
	if p.stopBy != before.stopBy || (pod.DeletionTimestamp == nil) != (before.home.DeletionTimestamp == nil) {
		c.queue.Add(queueKey{pod: pod.UID})
	}
	return c.reportLocked(p), nil
}

// Remove implements provider.Provider. It waits for the remote cluster, because List must not return the pod afterwards.
func (c *cluster) Remove(ctx context.Context, uid types.UID) error {
	p, conn, err := c.beginRemoval(uid)
	if p == nil {
		return err
	}
	ctx, cancel := remoteapi.Bind(ctx, conn.ctx, removeTimeout)
	defer cancel()
	if err := p.writeLock.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("wait for the pod's last request to the remote cluster: %w", err)
	}
	defer p.writeLock.Release(1)
	if err := c.deleteRemoteObjects(ctx, conn, p); err != nil {
		return fmt.Errorf("clean up in the remote cluster: %w", err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if p.remote != nil {
		c.deletedUIDs.Set(p.remote.UID, nil, tombstoneTTL)
		delete(c.podsByRemoteUID, p.remote.UID)
	}
	delete(c.pods, uid)
	return nil
}

// beginRemoval returns the pod if its remote objects can be deleted now.
func (c *cluster) beginRemoval(uid types.UID) (*trackedPod, *connection, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch p := c.pods[uid]; {
	case p == nil:
	case c.conn != nil:
		c.advanceLocked(p, podEvent{kind: eventRemove})
		return p, c.conn, nil
	case p.neverSubmitted():
		c.exports.ForgetPod(uid)
		delete(c.pods, uid) // the watches find any leftovers after reconnecting
	default:
		return nil, nil, c.unreachableLocked()
	}
	return nil, nil, nil
}

func (c *cluster) deleteRemoteObjects(ctx context.Context, conn *connection, p *trackedPod) error {
	c.mu.Lock()
	name, mirrors := p.remoteName(c.owner), p.mirrors.UnsortedList()
	c.mu.Unlock()
	if name.Name != "" {
		remote, err := c.getPod(ctx, name)
		if remote != nil {
			if err = c.deletePod(ctx, remote, nil); err == nil {
				c.deletedUIDs.Set(remote.UID, nil, tombstoneTTL)
			}
		}
		if err != nil {
			return c.rebindIfForbidden(ctx, conn, name.Namespace, err)
		}
	}
	for _, key := range mirrors {
		if err := c.deleteMirrorIfUnused(ctx, conn, key); err != nil {
			return c.rebindIfForbidden(ctx, conn, key.namespace, err)
		}
	}
	return nil
}
