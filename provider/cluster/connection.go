package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// maxSuspension is about as long as a server keeps the history that a watch resumes from.
const maxSuspension = 5 * time.Minute

// connection is one set of watches of the remote cluster. It is suspended while the server is
// overloaded, so that nothing has to be listed again. Any other outage ends it, so that no
// watch is still backing off when the cluster returns.
type connection struct {
	ctx  context.Context
	fail context.CancelCauseFunc
	// pods holds our own remote pods.
	pods *remoteapi.Cache[*v1.Pod]

	// cluster.mu guards these fields. The connection is in use while it is synced and not suspended.
	namespaces        map[string]*remoteNamespace
	synced, suspended bool
}

func (conn *connection) hasPod(name types.NamespacedName) bool {
	return conn.pods.Get(name.Namespace, name.Name) != nil
}

// connection returns the one in use, or why there is none.
func (c *cluster) connection() (*connection, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.conn == nil {
		return nil, c.unreachableLocked()
	}
	return c.conn, nil
}

func (c *cluster) connectionContext() (context.Context, error) {
	conn, err := c.connection()
	if err != nil {
		return nil, err
	}
	return conn.ctx, nil
}

func (c *cluster) unreachableLocked() error {
	return fmt.Errorf("%w: %s", provider.ErrUnreachable, c.outage)
}

// stayConnected runs one connection after another until ctx ends. It calls settled
// whenever the remote cluster is fully known, or known to be unreachable.
func (c *cluster) stayConnected(ctx context.Context, settled func()) {
	defer c.client.CloseConnections()
	// The back-off spares a cluster that answers pings, but whose lists fail.
	initial := wait.Backoff{Duration: 5 * time.Second, Factor: 2, Cap: 30 * time.Second, Steps: math.MaxInt}
	relist := initial
	var delay time.Duration
	_ = wait.DelayFunc(func() time.Duration { return delay }).Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		var cause error
		if delay, cause = c.client.Ping(ctx); cause == nil {
			began := time.Now()
			var synced bool
			if synced, cause = c.runConnection(ctx, settled); synced {
				relist = initial
			}
			delay = relist.Step() - time.Since(began)
		}
		if ctx.Err() == nil {
			c.markUnreachable(cause)
			settled()
		}
		return false, nil
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conn, c.outage = nil, "the agent is stopping"
}

// runConnection returns whether the connection ever synced, and why it ended.
func (c *cluster) runConnection(ctx context.Context, settled func()) (synced bool, cause error) {
	conn := &connection{namespaces: map[string]*remoteNamespace{}}
	conn.ctx, conn.fail = context.WithCancelCause(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { conn.fail(c.monitor(conn)) })

	capacity := c.watchCapacity(conn)
	if synced = c.watchOwnObjects(conn) && cache.WaitFor(conn.ctx, "", capacity.nodes.Synced); synced {
		c.choosePlatform(capacity.nodes.List())
		c.mu.Lock()
		conn.synced = true
		c.useIfReadyLocked(conn)
		c.mu.Unlock()
		running.Go(func() { c.trackCapacity(conn.ctx, capacity, settled) })
	}
	<-conn.ctx.Done()
	return synced, context.Cause(conn.ctx)
}

// monitor pings until the connection must end, and returns why. Two failures in a row are an outage.
func (c *cluster) monitor(conn *connection) error {
	delay, answeredAt, failures := remoteapi.PingPeriod, time.Now(), 0
	return wait.DelayFunc(func() time.Duration { return delay }).Until(conn.ctx, false, true, func(ctx context.Context) (_ bool, err error) {
		if delay, err = c.client.Ping(ctx); err == nil {
			answeredAt, failures = time.Now(), 0
			c.setSuspended(conn, false)
			return false, nil
		}
		if failures++; failures < 2 {
			return false, nil
		}
		// A server whose storage is slow answers with an internal error.
		overloaded := remoteapi.IsOverload(err) || apierrors.IsInternalError(err)
		if !overloaded || time.Since(answeredAt) >= maxSuspension || ctx.Err() != nil {
			return false, err
		}
		c.setSuspended(conn, true)
		c.markUnreachable(err)
		return false, nil
	})
}

func (c *cluster) setSuspended(conn *connection, suspended bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	conn.suspended = suspended
	c.useIfReadyLocked(conn)
}

// watchOwnObjects returns true once all objects with our ownership mark are known.
func (c *cluster) watchOwnObjects(conn *connection) bool {
	conn.pods = remoteapi.Watch[*v1.Pod, *v1.Pod]{
		Resource: "pods", Labels: c.owner.Labels(), Example: &v1.Pod{}, Trim: remoteapi.WithoutManagedFields[*v1.Pod],
		OnChange: c.observePodLocked, OnFailure: conn.fail,
	}.Start(conn.ctx, c.client, &c.mu)
	// Until the pods are known, every mirror would seem unused.
	if !cache.WaitFor(conn.ctx, "", conn.pods.Synced) {
		return false
	}
	watched := remoteapi.Watch[*v1.Namespace, *v1.Namespace]{
		Resource: "namespaces", Labels: c.owner.Labels(), Example: &v1.Namespace{}, Trim: remoteapi.WithoutManagedFields[*v1.Namespace],
		OnChange: func(namespace *v1.Namespace, change remoteapi.Change) {
			c.observeNamespaceLocked(conn, namespace, change)
		}, OnFailure: conn.fail,
	}.Start(conn.ctx, c.client, &c.mu)
	if !cache.WaitFor(conn.ctx, "", watched.Synced) {
		return false
	}
	c.mu.Lock()
	namespaces := slices.Collect(maps.Values(conn.namespaces))
	c.mu.Unlock()
	for _, namespace := range namespaces {
		<-namespace.attempted
	}
	return conn.ctx.Err() == nil
}

// useIfReadyLocked puts the connection to use, and catches up on what the outage held back.
func (c *cluster) useIfReadyLocked(conn *connection) {
	if !conn.synced || conn.suspended || c.conn == conn {
		return
	}
	c.host.Log.Info("connected to the remote cluster", "server", c.client.Config.Host)
	c.conn = conn
	c.OnConnected(conn.ctx)
	for _, p := range c.pods {
		c.resyncLocked(p)
	}
	// A mirror may have lost its last pod during the outage.
	for _, namespace := range conn.namespaces {
		for kind, cached := range namespace.mirrors {
			for _, summary := range cached.List() {
				c.observeMirrorLocked(kind, summary, remoteapi.Listed)
			}
		}
	}
	c.notifyReachabilityLocked()
}

func (c *cluster) markUnreachable(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The first network error stands for the whole outage, as the text of later ones
	// varies with ports and timing, and each change would be written to every waiting pod.
	_, isAnswer := errors.AsType[*apierrors.StatusError](cause)
	outage := fmt.Sprintf("cannot use the remote cluster at %s: %v", c.client.Config.Host, cause)
	if c.conn == nil && c.outageLogged && (!isAnswer || outage == c.outage) {
		return
	}
	if c.conn != nil {
		c.eventsSeenUntil = time.Now().Add(-remoteapi.DetectionTime)
	}
	c.host.Log.Warn("the remote cluster is unreachable; its pods are left as they are", "server", c.client.Config.Host, "error", cause)
	c.conn, c.outage = nil, outage
	c.outageLogged = true
	c.notifyReachabilityLocked()
}

// notifyReachabilityLocked has the agent ask again for all that shows an outage: the Node, and the pods that wait.
func (c *cluster) notifyReachabilityLocked() {
	c.host.Observer.NodeChanged()
	for uid, p := range c.pods {
		if p.remote == nil || len(p.remote.Status.ContainerStatuses) == 0 {
			c.host.Observer.PodChanged(uid)
		}
	}
}
