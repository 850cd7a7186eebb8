package cluster

import (
	"cmp"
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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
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

// connection returns the connection in use, or an error that describes the outage.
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
// whenever the caches have synced and the capacity is counted, or an attempt has failed.
func (c *cluster) stayConnected(ctx context.Context, settled func()) {
	defer c.client.CloseConnections()
	// The back-off limits the load on a cluster that answers pings, but fails lists.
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

// watchOwnObjects returns true once all objects with our ownership labels are cached.
func (c *cluster) watchOwnObjects(conn *connection) bool {
	conn.pods = remoteapi.Watch[*v1.Pod, *v1.Pod]{
		Resource: "pods", Labels: c.owner.Labels(), Example: &v1.Pod{},
		OnChange: c.observePodLocked, OnFailure: conn.fail,
	}.Start(conn.ctx, c.client, &c.mu)
	// Until the pods are known, every mirror would seem unused.
	if !cache.WaitFor(conn.ctx, "", conn.pods.Synced) {
		return false
	}
	watched := remoteapi.Watch[*v1.Namespace, *v1.Namespace]{
		Resource: "namespaces", Labels: c.owner.Labels(), Example: &v1.Namespace{}, OnFailure: conn.fail,
		OnChange: func(namespace *v1.Namespace, change remoteapi.Change) {
			c.observeNamespaceLocked(conn, namespace, change)
		},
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

// useIfReadyLocked activates a connection that is synced and not suspended, and requeues the work that was dropped without one.
func (c *cluster) useIfReadyLocked(conn *connection) {
	if !conn.synced || conn.suspended || c.conn == conn {
		return
	}
	c.host.Log.Info("connected to the remote cluster", "server", c.client.Config.Host)
	c.conn = conn
	c.OnConnected(conn.ctx)
	for _, p := range c.pods {
		c.reportToExportsLocked(p)
		c.resyncLocked(p)
	}
	c.exports.Resync()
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
	// The first network error is kept for the whole outage, because the text of later ones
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

// notifyReachabilityLocked has the agent refresh the statuses that report an outage: the Node's, and those of waiting pods.
func (c *cluster) notifyReachabilityLocked() {
	c.host.Observer.NodeChanged()
	for uid, p := range c.pods {
		if p.remote == nil || len(p.remote.Status.ContainerStatuses) == 0 {
			c.host.Observer.PodChanged(uid)
		}
	}
}

// remoteNamespace is a namespace of ours, with the watches in it. The provider never
// deletes one, because the remote cluster's operator may have put quotas and policies there.
type remoteNamespace struct {
	name string
	// preexisting says that it is older than the connection, and so may hold leftovers.
	preexisting bool
	stop        context.CancelFunc
	// attempted is closed when the first attempt to watch it has succeeded or failed.
	attempted <-chan struct{}

	// cluster.mu guards these fields. mirrors is nil while the watches do not work, and err then says why.
	mirrors mirrorCaches
	err     error
}

type mirrorCaches map[mirrorKind]*remoteapi.Cache[*mirrorSummary]

// cachedMirrors returns nil unless the namespace is ready for use.
func (c *cluster) cachedMirrors(conn *connection, name string) mirrorCaches {
	c.mu.Lock()
	defer c.mu.Unlock()
	if namespace := conn.namespaces[name]; namespace != nil {
		return namespace.mirrors
	}
	return nil
}

// ensureNamespace returns nil if the remote namespace for a home one is ready for use. If it
// does not exist, it is created, and the caller gets provider.ErrAgain until its watches have synced.
func (c *cluster) ensureNamespace(ctx context.Context, home string) error {
	conn, err := c.connection()
	if err != nil {
		return err
	}
	name := c.owner.Namespace(home)
	c.mu.Lock()
	known := conn.namespaces[name]
	if known != nil && known.mirrors == nil {
		err = cmp.Or(known.err, provider.ErrAgain)
	}
	c.mu.Unlock()
	if known != nil {
		return err
	}

	found, err := c.client.Core.Namespaces().Create(ctx, &v1.Namespace{ObjectMeta: metav1.ObjectMeta{
		Name: name, Labels: c.owner.Labels(), Annotations: map[string]string{remoteapi.NodeKey: c.owner.Node, remoteapi.NamespaceKey: home},
	}}, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		found, err = c.client.Core.Namespaces().Get(ctx, name, metav1.GetOptions{})
	}
	switch {
	case err != nil:
		return fmt.Errorf("cannot create the remote namespace %s: %w", name, err)
	case !c.owner.Owns(found):
		return remoteapi.NotOwned("namespace", name)
	case found.DeletionTimestamp != nil:
		return fmt.Errorf("the remote namespace %s is being deleted, and is made anew once it is gone", name)
	}
	return provider.ErrAgain
}

func (c *cluster) observeNamespaceLocked(conn *connection, namespace *v1.Namespace, change remoteapi.Change) {
	name := namespace.Name
	known := conn.namespaces[name]
	switch usable := change != remoteapi.Deleted && namespace.DeletionTimestamp == nil; {
	case usable && known == nil && name == c.owner.Namespace(namespace.Annotations[remoteapi.NamespaceKey]):
		ctx, stop := context.WithCancel(conn.ctx)
		firstAttempt, attempted := context.WithCancel(ctx)
		conn.namespaces[name] = &remoteNamespace{name: name, preexisting: change == remoteapi.Listed, stop: stop, attempted: firstAttempt.Done()}
		go c.keepWatching(ctx, conn.namespaces[name], attempted)
	case !usable && known != nil:
		known.stop()
		delete(conn.namespaces, name)
	}
	if change == remoteapi.Deleted {
		c.resyncNamespaceLocked(name)
	}
}

func (c *cluster) resyncNamespaceLocked(name string) {
	for _, p := range c.pods {
		if p.remoteName(c.owner).Namespace == name {
			c.resyncLocked(p)
		}
	}
}

// keepWatching starts the namespace's watches again after each failure, until ctx ends.
func (c *cluster) keepWatching(ctx context.Context, namespace *remoteNamespace, attempted func()) {
	backoff := wait.Backoff{Duration: minRetryDelay, Factor: 2, Cap: maxRetryDelay, Steps: math.MaxInt}
	_ = backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		defer attempted()
		err := c.ensureRole(ctx, namespace.name)
		if err == nil {
			err = c.watchNamespace(ctx, namespace, attempted)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if namespace.err == nil && ctx.Err() == nil {
			c.host.Log.Warn("cannot use a remote namespace; retrying", "namespace", namespace.name, "error", err)
		}
		namespace.mirrors = nil
		namespace.err = fmt.Errorf("cannot use the remote namespace %s: %w", namespace.name, err)
		return false, nil
	})
}

// watchNamespace calls synced once the namespace is ready for use, and returns when a watch fails.
func (c *cluster) watchNamespace(ctx context.Context, namespace *remoteNamespace, synced func()) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	mirrors := mirrorCaches{}
	for kind, example := range map[mirrorKind]runtime.Object{configMapKind: &v1.ConfigMap{}, secretKind: &v1.Secret{}} {
		mirrors[kind] = remoteapi.Watch[runtime.Object, *mirrorSummary]{
			Resource: kind.resource(), Namespace: namespace.name, Labels: c.owner.Labels(), Example: example, OnFailure: fail,
			Trim:     func(object runtime.Object) *mirrorSummary { return asMirror(object).summary() },
			OnChange: func(summary *mirrorSummary, change remoteapi.Change) { c.observeMirrorLocked(kind, summary, change) },
		}.Start(ctx, c.client, &c.mu)
	}
	events := remoteapi.Watch[*v1.Event, *cachedEvent]{
		Resource: "events", Namespace: namespace.name, Fields: eventFields, Example: &v1.Event{},
		Trim: trimEvent, OnChange: c.observeEventLocked, OnFailure: fail,
	}.Start(ctx, c.client, &c.mu)

	if cache.WaitFor(ctx, "", mirrors[configMapKind].Synced, mirrors[secretKind].Synced, events.Synced) {
		c.mu.Lock()
		namespace.mirrors, namespace.err = mirrors, nil
		if c.conn != nil {
			c.resyncNamespaceLocked(namespace.name)
		}
		c.mu.Unlock()
		synced()
	}
	<-ctx.Done()
	return context.Cause(ctx)
}

// ensureRole binds the role that pods need in a namespace of ours. Reading a Secret shows whether it is bound.
func (c *cluster) ensureRole(ctx context.Context, namespace string) error {
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	return c.client.EnsureRole(ctx, c.owner, namespace, namespaceRole, func() error {
		_, err := c.client.Core.Secrets(namespace).Get(ctx, namespaceRole, metav1.GetOptions{})
		return remoteapi.IgnoreAbsent(err)
	})
}

// rebindIfForbidden returns err. Forbidden may mean that someone deleted the RoleBinding, so it restores that for the retry.
func (c *cluster) rebindIfForbidden(ctx context.Context, conn *connection, namespace string, err error) error {
	if apierrors.IsForbidden(err) && c.cachedMirrors(conn, namespace) != nil {
		return errors.Join(err, c.ensureRole(ctx, namespace))
	}
	return err
}
