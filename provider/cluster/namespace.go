package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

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

// rebindIfForbidden passes err on. Forbidden may mean that someone has deleted the role's binding, which it restores for the next try.
func (c *cluster) rebindIfForbidden(ctx context.Context, conn *connection, namespace string, err error) error {
	if apierrors.IsForbidden(err) && c.cachedMirrors(conn, namespace) != nil {
		return errors.Join(err, c.ensureRole(ctx, namespace))
	}
	return err
}
