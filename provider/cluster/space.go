package cluster

import (
	"context"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
)

// space is a remote namespace of ours, with the watches in it. Its namespace is never
// deleted: the remote cluster's operator may have put quotas and policies there.
// cluster.mu guards err and mirrors.
type space struct {
	name string
	// inherited says that it is older than the session, and so may hold leftovers.
	inherited bool
	close     context.CancelFunc
	// tried ends with the first attempt to watch the namespace.
	tried context.Context

	err error
	// mirrors is nil while the watches do not work.
	mirrors mirrorStores
}

type mirrorStores map[kind]cache.Store

// seenMirror is what a watch keeps of a ConfigMap or a Secret.
type seenMirror struct {
	metav1.ObjectMeta
	digest string
}

func summarize(m *mirror) *seenMirror {
	seen := &seenMirror{ObjectMeta: identityOf(m), digest: m.digest()}
	seen.Labels = m.Labels
	return seen
}

func (m mirrorStores) seen(key objectKey) *seenMirror {
	object, _, _ := m[key.kind].GetByKey(key.path()) // an informer's store gives no errors
	seen, _ := object.(*seenMirror)
	return seen
}

// reviewMirrors goes over all that the watches hold, for what lost its last pod during an outage. It needs the lock.
func (c *cluster) reviewMirrors(s *space) {
	for k, store := range s.mirrors {
		for _, seen := range contentOf[*seenMirror](store) {
			c.sawMirror(objectKey{k, s.name, seen.Name}, seen, false)
		}
	}
}

// spaceOf returns nil unless the namespace is ready for use.
func (c *cluster) spaceOf(s *session, namespace string) mirrorStores {
	c.mu.Lock()
	defer c.mu.Unlock()
	if space := s.spaces[namespace]; space != nil {
		return space.mirrors
	}
	return nil
}

// ensureSpace returns nil if the remote namespace for a home one is ready for use, and else sets about making it.
func (c *cluster) ensureSpace(ctx context.Context, s *session, home string) error {
	name := c.owner.namespace(home)
	c.mu.Lock()
	space := s.spaces[name]
	var err error
	if space != nil && space.mirrors == nil {
		if err = space.err; err == nil {
			err = errNotYet
		}
	}
	c.mu.Unlock()
	if space != nil {
		return err
	}

	namespaces := c.client.CoreV1().Namespaces()
	found, err := namespaces.Create(ctx, &v1.Namespace{ObjectMeta: metav1.ObjectMeta{
		Name: name, Labels: c.owner.mark(), Annotations: map[string]string{nodeKey: c.owner.node, namespaceKey: home},
	}}, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		found, err = namespaces.Get(ctx, name, metav1.GetOptions{})
	}
	switch {
	case err != nil:
		return fmt.Errorf("cannot create the remote namespace %s: %w", name, err)
	case !c.owner.owns(found):
		return notOurs("namespace", name)
	case found.DeletionTimestamp != nil:
		return fmt.Errorf("the remote namespace %s is being deleted, and is made anew once it is gone", name)
	}
	return errNotYet
}

// sawNamespace needs the lock.
func (c *cluster) sawNamespace(s *session, namespace *v1.Namespace, what change) {
	known := s.spaces[namespace.Name]
	switch usable := what != deleted && namespace.DeletionTimestamp == nil; {
	case usable && known == nil && namespace.Name == c.owner.namespace(namespace.Annotations[namespaceKey]):
		ctx, cancel := context.WithCancel(s.ctx)
		tried, done := context.WithCancel(ctx)
		fresh := &space{name: namespace.Name, inherited: what == listed, close: cancel, tried: tried}
		s.spaces[namespace.Name] = fresh
		go c.tend(ctx, fresh, done)
	case !usable && known != nil:
		known.close()
		delete(s.spaces, namespace.Name)
	}
	if what == deleted {
		c.wake(namespace.Name)
	}
}

// wake has the pods of a remote namespace looked at, and needs the lock.
func (c *cluster) wake(namespace string) {
	for uid, r := range c.pods {
		if its, _ := r.place(c.owner); its == namespace {
			r.stale = true
			c.queue.Add(task{pod: uid})
		}
	}
}

// tend keeps the namespace watched until ctx ends.
func (c *cluster) tend(ctx context.Context, s *space, tried func()) {
	for pause := firstRetry; ctx.Err() == nil; pause = min(2*pause, lastRetry) {
		err := c.grant(ctx, s.name)
		if err == nil {
			err = c.watchSpace(ctx, s, tried)
		}
		c.mu.Lock()
		if s.err == nil && ctx.Err() == nil {
			c.host.Log.Warn("Cannot use a remote namespace; retrying", "namespace", s.name, "err", err)
		}
		s.mirrors, s.err = nil, fmt.Errorf("cannot use the remote namespace %s: %w", s.name, err)
		c.mu.Unlock()
		tried()
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

func (c *cluster) watchSpace(ctx context.Context, s *space, ready func()) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	handler := func(k kind) func(*seenMirror, change) {
		return func(seen *seenMirror, what change) {
			c.sawMirror(objectKey{k, s.name, seen.Name}, seen, what == deleted)
		}
	}
	configMaps, configMapsSynced := watchOf[*v1.ConfigMap, *seenMirror]{
		resource: "configmaps", namespace: s.name, labels: c.owner.mark().String(), example: &v1.ConfigMap{}, broken: fail,
		trim: func(m *v1.ConfigMap) *seenMirror { return summarize(fromConfigMap(m)) }, handle: handler(configMapKind),
	}.start(ctx, c)
	secrets, secretsSynced := watchOf[*v1.Secret, *seenMirror]{
		resource: "secrets", namespace: s.name, labels: c.owner.mark().String(), example: &v1.Secret{}, broken: fail,
		trim: func(m *v1.Secret) *seenMirror { return summarize(fromSecret(m)) }, handle: handler(secretKind),
	}.start(ctx, c)
	_, eventsSynced := watchOf[*v1.Event, *seenEvent]{
		resource: "events", namespace: s.name, fields: eventFields, example: &v1.Event{}, broken: fail,
		trim: summarizeEvent, handle: c.sawEvent,
	}.start(ctx, c)

	if cache.WaitFor(ctx, "", configMapsSynced, secretsSynced, eventsSynced) {
		c.mu.Lock()
		s.mirrors, s.err = mirrorStores{configMapKind: configMaps, secretKind: secrets}, nil
		if c.session != nil {
			c.wake(s.name)
		}
		c.mu.Unlock()
		ready()
	}
	<-ctx.Done()
	return context.Cause(ctx)
}
