package cluster

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/exports"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// deadlineSlack is how long past its grace period a pod has to end by its deadline, before it is deleted.
const deadlineSlack = 10 * time.Second

// queueKey is a pod to sync, or else a mirror that may be unused.
type queueKey struct {
	pod    types.UID
	mirror mirrorKey
}

// homeError is an error whose cause lies in the home cluster.
type homeError struct{ error }

// runWorker retries each failure with back-off. It drops keys during an outage, because reconnecting requeues everything.
func (c *cluster) runWorker(ctx context.Context) {
	for {
		key, quit := c.queue.Get()
		if quit {
			return
		}
		if conn, err := c.connection(); err == nil && ctx.Err() == nil {
			if err := c.syncKey(ctx, conn, key); err != nil {
				c.host.Log.Debug("work in the remote cluster failed; retrying", "uid", key.pod, "object", key.mirror.name, "error", err)
				c.queue.AddRateLimited(key)
			} else {
				c.queue.Forget(key)
			}
		}
		c.queue.Done(key)
	}
}

// podSync is one attempt to reconcile a pod's remote objects. It holds the pod's writeLock.
type podSync struct {
	cluster *cluster
	conn    *connection
	tracked *trackedPod

	// These are copied from tracked, so that requests need not hold cluster.mu.
	pod          podLifecycle
	inputs       provider.Inputs
	mirrorsStale bool

	resizeError string
}

func (c *cluster) syncKey(ctx context.Context, conn *connection, key queueKey) error {
	ctx, cancel := remoteapi.Bind(ctx, conn.ctx, syncTimeout)
	defer cancel()
	if key.pod == "" {
		return c.deleteMirrorIfUnused(ctx, conn, key.mirror)
	}
	c.mu.Lock()
	p := c.pods[key.pod]
	skip := p == nil || p.lastSync.rejection != nil && p.state < podTerminating
	c.mu.Unlock()
	if skip {
		return nil
	}
	if err := p.writeLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.writeLock.Release(1)

	s := &podSync{cluster: c, conn: conn, tracked: p}
	c.mu.Lock()
	s.snapshotLocked()
	c.mu.Unlock()
	err := s.run(ctx)
	return s.finish(c.rebindIfForbidden(ctx, conn, s.pod.remoteName(c.owner).Namespace, err))
}

func (s *podSync) snapshotLocked() {
	s.pod, s.inputs = s.tracked.podLifecycle, s.tracked.inputs
	s.mirrorsStale = s.mirrorsStale || s.tracked.mirrorsStale
	s.tracked.mirrorsStale = false
}

// run carries out what nextAction decides. Looking the pod up and creating it each lead to a new decision.
func (s *podSync) run(ctx context.Context) error {
	name := s.pod.remoteName(s.cluster.owner)
	action := s.pod.nextAction(s.pod.remote != nil && s.conn.hasPod(name))
	if action == actionLookUp {
		remote, err := s.cluster.getPod(ctx, name)
		if err != nil {
			return err
		}
		action = s.observe(remote)
	}
	if action == actionCreate {
		remote, err := s.create(ctx)
		if err != nil {
			return err
		}
		action = s.observe(remote)
	}
	switch action {
	case actionStop:
		return s.stop(ctx)
	case actionRelease, actionUpdate:
		var err error
		if s.mirrorsStale {
			err = s.syncMirrors(ctx)
		}
		if err == nil && action == actionRelease {
			var duplicate bool
			if duplicate, err = s.release(ctx); duplicate {
				return s.cluster.deletePod(ctx, s.pod.remote, nil)
			}
		}
		return errors.Join(err, s.syncHosts(ctx), s.refreshVolumes(ctx), s.update(ctx))
	}
	return nil
}

// observe records the server's answer, where nil means that it has no such pod, and returns the next
// action. The watch takes precedence over the answer, because it delivers a pod's states in order.
func (s *podSync) observe(remote *v1.Pod) podAction {
	c, p := s.cluster, s.tracked
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case remote == nil && !s.conn.hasPod(p.remoteName(c.owner)): // otherwise the watch will deliver its final state
		c.advanceLocked(p, podEvent{kind: eventAbsent})
		c.host.Observer.PodChanged(p.home.UID)
	case remote != nil && (p.remote == nil || p.remote.UID != remote.UID):
		c.observePodLocked(remote, remoteapi.Written)
	}
	s.snapshotLocked()
	if remote == nil {
		return actionNone
	}
	return s.pod.nextAction(true)
}

// finish records the result and notifies the agent. It returns the error if the sync should be retried.
func (s *podSync) finish(err error) error {
	c, p := s.cluster, s.tracked
	c.mu.Lock()
	defer c.mu.Unlock()
	p.mirrorsStale = p.mirrorsStale || s.mirrorsStale
	// An outage is reported as such, not as each request's error.
	if c.conn != s.conn || s.conn.ctx.Err() != nil || errors.Is(err, provider.ErrAgain) {
		return err
	}
	result := syncResult{resizeError: s.resizeError}
	if errors.As(err, &result.rejection) {
		err = nil
	}
	if err != nil && !p.ended() {
		result.waiting = provider.Problem{Reason: reasonRemoteError, Message: err.Error()}
		if _, atHome := errors.AsType[homeError](err); atHome {
			result.waiting.Reason = reasonConfigError
		} else if _, forRelay := errors.AsType[*exports.NotReady](err); forRelay {
			result.waiting.Reason = exports.ReasonNotReady
		}
		if result.waiting != p.lastSync.waiting {
			c.host.Observer.Event(provider.Event{Pod: p.home, Warning: true, Reason: result.waiting.Reason, Message: result.waiting.Message})
		}
	}
	if result != p.lastSync {
		p.lastSync = result
		c.host.Observer.PodChanged(p.home.UID)
	}
	return err
}

// syncAfter queues the pod again.
func (s *podSync) syncAfter(delay time.Duration) {
	s.cluster.queue.AddAfter(queueKey{pod: s.pod.home.UID}, delay)
}

// create returns the remote pod, which an earlier attempt may have made already.
func (s *podSync) create(ctx context.Context) (*v1.Pod, error) {
	c, home := s.cluster, s.pod.home
	// An earlier agent, with other settings, may have admitted the pod.
	admitted := *home
	admitted.Spec.EphemeralContainers = nil
	if err := c.Check(&admitted); err != nil {
		return nil, err
	}
	access, err := c.exports.Prepare(home)
	if err != nil {
		return nil, err
	}
	if err := c.ensureNamespace(ctx, home.Namespace); err != nil {
		return nil, err
	}
	if err := s.syncMirrors(ctx); err != nil {
		return nil, err
	}
	wanted, err := remotePod(ctx, c.owner, home, s.inputs, c.nodeSelector(), access)
	if err != nil {
		return nil, homeError{err}
	}
	c.avoidUnlabelledPods(wanted, home)
	if s.tracked.volumesVersion != "" {
		wanted.Annotations[volumesVersionKey] = s.tracked.volumesVersion
	}
	remote, err := c.client.Core.Pods(wanted.Namespace).Create(ctx, wanted, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		name := s.pod.remoteName(c.owner)
		if remote, err = c.getPod(ctx, name); err == nil && remote == nil {
			return nil, remoteapi.NotOwned("pod", name.String())
		}
	}
	switch {
	// Pod Security admission marks its refusals by their text alone.
	case apierrors.IsInvalid(err), apierrors.IsRequestEntityTooLargeError(err),
		apierrors.IsForbidden(err) && strings.Contains(err.Error(), "violates PodSecurity"):
		return nil, &provider.Rejection{Reason: reasonRejected, Message: "the remote cluster refused the pod: " + err.Error()}
	case err != nil:
		return nil, fmt.Errorf("cannot create the remote pod: %w", err)
	}
	return remote, nil
}

// release records the remote pod in the home pod's status, and then lets it run. If the
// home pod has another one on record, this one is a duplicate and stays gated.
func (s *podSync) release(ctx context.Context) (duplicate bool, err error) {
	c, remote := s.cluster, s.pod.remote
	if err := checkNothingDropped(s.pod.home, remote); err != nil {
		return false, err
	}
	ours := provider.Submission{Stage: provider.Submitted, Detail: fmt.Sprintf("%s/%s (%s)", remote.Namespace, remote.Name, remote.UID)}
	recorded, err := c.host.Journal.Swap(ctx, s.pod.home, provider.Submission{}, ours)
	c.mu.Lock()
	tooLate := s.tracked.state >= podTerminating
	c.mu.Unlock()
	switch {
	case tooLate, errors.Is(err, provider.ErrPodGone):
		return false, nil
	case err != nil:
		return false, homeError{err}
	case recorded != ours:
		return true, nil
	}
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},"spec":{"schedulingGates":[{"name":%q,"$patch":"delete"}]}}`, remote.UID, handOverGate)
	if _, err := c.client.Core.Pods(remote.Namespace).Patch(ctx, remote.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}); err != nil {
		return false, fmt.Errorf("cannot release the remote pod: %w", err)
	}
	return false, nil
}

func (s *podSync) stop(ctx context.Context) error {
	home, remote, stopBy := s.pod.home, s.pod.remote, *s.pod.stopBy
	if remote == nil {
		s.observe(nil)
		return nil
	}
	if s.tracked.stopSent.Equal(stopBy) {
		return nil
	}
	// The home pod has passed its deadline and is not being deleted. Ending the remote pod
	// by a deadline too, and not by deletion, keeps its logs.
	untilDeletion := time.Until(stopBy) + deadlineSlack
	if home.DeletionTimestamp == nil && home.Spec.ActiveDeadlineSeconds != nil && remote.Status.StartTime != nil && untilDeletion > 0 {
		s.syncAfter(untilDeletion)
		return s.patch(ctx, &v1.Pod{}, &v1.Pod{Spec: v1.PodSpec{ActiveDeadlineSeconds: new(int64(1))}})
	}
	// With no grace at all, the remote pod would vanish while it still runs.
	grace := max(1, int64(math.Ceil(time.Until(stopBy).Seconds())))
	if err := s.cluster.deletePod(ctx, remote, &grace); err != nil {
		return fmt.Errorf("cannot stop the remote pod: %w", err)
	}
	s.tracked.stopSent = stopBy
	return nil
}
