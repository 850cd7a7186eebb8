package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
)

// Only a request shows that a quiet connection has stalled. Two misses in a row are an outage.
const (
	heartbeatPeriod  = 3 * time.Second
	heartbeatTimeout = 5 * time.Second
	reconnectPause   = time.Second
	// relistPause spares a cluster that answers, but whose lists fail.
	relistPause = 5 * time.Second
)

// session is one unbroken spell of contact with the remote cluster. Each has watches
// of its own, so that none is still backing off when the cluster returns.
type session struct {
	ctx  context.Context
	fail context.CancelCauseFunc
	// pods holds our own remote pods.
	pods cache.Store
	// spaces, by remote namespace, and services, if they are mirrored, are guarded by cluster.mu.
	spaces   map[string]*space
	services cache.Store
}

// bind returns a context that ends with the session too, and after the timeout unless that is zero.
func (s *session) bind(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	detach := context.AfterFunc(s.ctx, func() { cancel(context.Cause(s.ctx)) })
	stop := func() {}
	if timeout > 0 {
		ctx, stop = context.WithTimeout(ctx, timeout)
	}
	return ctx, func() { detach(); stop(); cancel(nil) }
}

// shows reports whether the watch has the pod.
func (s *session) shows(namespace, name string) bool {
	_, found, _ := s.pods.GetByKey(namespace + "/" + name) // an informer's store gives no errors
	return found
}

// stayConnected calls settled whenever the remote cluster is fully known, or known to be away.
func (c *cluster) stayConnected(ctx context.Context, settled func()) {
	defer c.client.hangUp()
	for ctx.Err() == nil {
		pause, err := reconnectPause, c.ping(ctx)
		if err == nil {
			began := time.Now()
			err = c.runSession(ctx, settled)
			pause = relistPause - time.Since(began)
		}
		c.lose(err, ctx.Err() != nil)
		settled()
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

// ping needs the credentials and the remote cluster's storage to work, too.
func (c *cluster) ping(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, heartbeatTimeout)
	defer cancel()
	err := c.client.CoreV1().RESTClient().Get().Resource("namespaces").Name(metav1.NamespaceDefault).MaxRetries(0).Do(limited).Error()
	if err != nil && limited.Err() != nil {
		c.client.hangUp()
		return fmt.Errorf("no answer in %s", heartbeatTimeout)
	}
	return err
}

func (c *cluster) runSession(ctx context.Context, settled func()) error {
	s := &session{spaces: map[string]*space{}}
	s.ctx, s.fail = context.WithCancelCause(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { s.fail(c.heartbeat(s.ctx)) })

	survey := c.startSurvey(s)
	if c.watchOwnObjects(s) && cache.WaitFor(s.ctx, "", survey.nodesSynced) {
		survey.choosePlatform()
		c.regain(s)
		running.Go(func() { survey.run(settled) })
	}
	<-s.ctx.Done()
	return context.Cause(s.ctx)
}

func (c *cluster) heartbeat(ctx context.Context) error {
	missed := false
	for pause := heartbeatPeriod; ; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
		err := c.ping(ctx)
		if err != nil && missed {
			return err
		}
		if missed, pause = err != nil, heartbeatPeriod; missed {
			pause = reconnectPause
		}
	}
}

// watchOwnObjects returns true once all that carries our mark is known.
func (c *cluster) watchOwnObjects(s *session) bool {
	var synced cache.DoneChecker
	s.pods, synced = watchOf[*v1.Pod, *v1.Pod]{
		resource: "pods", labels: c.owner.mark().String(), example: &v1.Pod{}, trim: withoutManagedFields[*v1.Pod], broken: s.fail,
		handle: func(pod *v1.Pod, what change) { c.sawPod(pod, what == deleted) },
	}.start(s.ctx, c)
	// Until the pods are known, every mirror would seem unused.
	if !cache.WaitFor(s.ctx, "", synced) {
		return false
	}
	_, synced = watchOf[*v1.Namespace, *v1.Namespace]{
		resource: "namespaces", labels: c.owner.mark().String(), example: &v1.Namespace{}, trim: withoutManagedFields[*v1.Namespace], broken: s.fail,
		handle: func(namespace *v1.Namespace, what change) { c.sawNamespace(s, namespace, what) },
	}.start(s.ctx, c)
	if !cache.WaitFor(s.ctx, "", synced) {
		return false
	}
	c.mu.Lock()
	spaces := slices.Collect(maps.Values(s.spaces))
	c.mu.Unlock()
	for _, space := range spaces {
		<-space.tried.Done()
	}
	return s.ctx.Err() == nil
}

func (c *cluster) regain(s *session) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.host.Log.Info("Connected to the remote cluster", "server", c.client.config.Host)
	c.session = s
	c.watchServices(s)
	for uid, r := range c.pods {
		r.stale = true
		c.queue.Add(task{pod: uid})
	}
	for _, space := range s.spaces {
		for _, key := range space.sharedMirrors() {
			c.queue.Add(task{object: key})
		}
	}
	c.announce()
}

func (c *cluster) lose(cause error, closing bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if closing {
		c.session, c.outage = nil, "the agent is stopping"
		return
	}
	// The first network error stands for the whole outage, as the text of later ones
	// varies with ports and timing, and each change would be written to every waiting pod.
	_, isAnswer := errors.AsType[*apierrors.StatusError](cause)
	outage := fmt.Sprintf("cannot use the remote cluster at %s: %v", c.client.config.Host, cause)
	if c.session == nil && c.outageTold && (!isAnswer || outage == c.outage) {
		return
	}
	if c.session != nil {
		c.heardUntil = time.Now().Add(-heartbeatPeriod - 2*heartbeatTimeout)
	}
	c.host.Log.Warn("The remote cluster is unreachable; its pods are left as they are", "server", c.client.config.Host, "err", cause)
	c.session, c.outage, c.outageTold = nil, outage, true
	c.announce()
}

// announce tells the agent that contact was made or lost, and needs the lock.
func (c *cluster) announce() {
	c.host.Observer.NodeChanged()
	for uid, r := range c.pods {
		if r.remote == nil || len(r.remote.Status.ContainerStatuses) == 0 {
			c.host.Observer.PodChanged(uid)
		}
	}
}
