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
	"k8s.io/client-go/tools/cache"
)

const (
	// These pauses spare a cluster that answers, but whose lists fail.
	firstRelistPause, lastRelistPause = 5 * time.Second, 30 * time.Second
	// longestSuspension is about as long as a server keeps the history that a watch resumes from.
	longestSuspension = 5 * time.Minute
)

// session is one set of watches of the remote cluster. It is suspended while the server is
// overloaded, so that nothing has to be listed again. Any other outage ends it, so that no
// watch is still backing off when the cluster returns.
type session struct {
	ctx  context.Context
	fail context.CancelCauseFunc
	// pods holds our own remote pods.
	pods cache.Store
	// spaces, by remote namespace, and services, if they are mirrored, are guarded by cluster.mu.
	spaces   map[string]*space
	services cache.Store
	// The session is in use while it is synced and not suspended. cluster.mu guards both.
	synced, suspended bool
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
	for relistPause := firstRelistPause; ctx.Err() == nil; {
		pause, err := c.heartbeat.ping(ctx)
		if err == nil {
			began := time.Now()
			var synced bool
			if synced, err = c.runSession(ctx, settled); synced {
				relistPause = firstRelistPause
			}
			pause, relistPause = relistPause-time.Since(began), min(2*relistPause, lastRelistPause)
		}
		c.lose(err, ctx.Err() != nil)
		settled()
		sleep(ctx, pause)
	}
}

// runSession returns whether the session ever synced, and why it ended.
func (c *cluster) runSession(ctx context.Context, settled func()) (synced bool, cause error) {
	s := &session{spaces: map[string]*space{}}
	s.ctx, s.fail = context.WithCancelCause(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { s.fail(c.monitor(s)) })

	survey := c.startSurvey(s)
	if synced = c.watchOwnObjects(s) && cache.WaitFor(s.ctx, "", survey.nodesSynced); synced {
		survey.choosePlatform()
		c.mu.Lock()
		s.synced = true
		c.regain(s)
		c.mu.Unlock()
		running.Go(func() { survey.run(settled) })
	}
	<-s.ctx.Done()
	return synced, context.Cause(s.ctx)
}

// monitor pings until the session must end. Two misses in a row are an outage.
func (c *cluster) monitor(s *session) error {
	var err error
	for pause, answeredAt := heartbeatPeriod, time.Now(); sleep(s.ctx, pause); {
		pause, err = c.heartbeat.ping(s.ctx)
		switch {
		case err == nil:
			answeredAt = time.Now()
			c.setSuspended(s, false)
		case c.heartbeat.misses < 2:
		// A server whose storage is slow answers with an internal error.
		case (isOverload(err) || apierrors.IsInternalError(err)) && time.Since(answeredAt) < longestSuspension && s.ctx.Err() == nil:
			c.setSuspended(s, true)
			c.lose(err, false)
		default:
			return err
		}
	}
	return s.ctx.Err()
}

func (c *cluster) setSuspended(s *session, suspended bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s.suspended = suspended
	c.regain(s)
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

// regain puts the session to use, if it has become fit for that. It needs the lock.
func (c *cluster) regain(s *session) {
	if !s.synced || s.suspended || c.session == s {
		return
	}
	c.host.Log.Info("Connected to the remote cluster", "server", c.client.config.Host)
	c.session = s
	c.watchServices(s)
	for uid, r := range c.pods {
		r.stale = true
		c.queue.Add(task{pod: uid})
	}
	for _, space := range s.spaces {
		c.reviewMirrors(space)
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
		c.heardUntil = time.Now().Add(-heartbeatPeriod - 3*leastPingTimeout)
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
