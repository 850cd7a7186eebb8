package podsync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
)

const (
	writers        = 16
	requestTimeout = 15 * time.Second
	// warnEvery counts a pod's failed writes. A warning for each would flood the log during an outage.
	warnEvery = 16

	firstRetry, lastRetry               = 10 * time.Millisecond, 5 * time.Second
	firstRefusedRetry, lastRefusedRetry = time.Second, 5 * time.Minute
)

// errStale says that a write was based on an outdated copy of the pod.
var errStale = errors.New("the pod changed meanwhile")

// SetStatus queues a write of the agent's fields of the pod's status, and restores them if others
// change them. The caller must not modify the status afterwards. An intermediate one is debounced.
func (s *Syncer) SetStatus(uid types.UID, status *v1.PodStatus, intermediate bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if state := s.states[uid]; state != nil && state.setDesired(status, intermediate, &s.debounce, time.Now()) {
		s.queue.AddAfter(uid, time.Until(state.due))
	}
}

// Flushed reports whether the server has taken or refused the last status set, or has lost the pod.
func (s *Syncer) Flushed(uid types.UID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	state := s.states[uid]
	if state == nil {
		return true
	}
	state.awaited = state.flushed != state.desired
	return !state.awaited
}

// Delete queues a deletion of the pod with no grace period. It never deletes another pod of the same name.
func (s *Syncer) Delete(uid types.UID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if state := s.states[uid]; state != nil {
		state.deleteRequested = true
		s.queue.Add(uid)
	}
}

// Run writes statuses, deletes pods and keeps the mirror pods until ctx ends.
func (s *Syncer) Run(ctx context.Context) {
	var running sync.WaitGroup
	if s.mirrors != nil {
		running.Go(func() { s.mirrors.run(ctx) })
	}
	for range writers {
		running.Go(func() {
			for s.next(ctx) {
			}
		})
	}
	<-ctx.Done()
	s.queue.ShutDown()
	running.Wait()
}

func (s *Syncer) next(ctx context.Context) bool {
	uid, closed := s.queue.Get()
	if closed {
		return false
	}
	defer s.queue.Done(uid)
	if ctx.Err() != nil {
		return false
	}

	s.mu.Lock()
	state := s.states[uid]
	if state == nil {
		s.mu.Unlock()
		s.queue.Forget(uid)
		s.refusals.Forget(uid)
		return true
	}
	plan, server, desired := state.plan(time.Now()), state.server, state.desired
	if plan.wait > 0 {
		s.mu.Unlock()
		s.queue.AddAfter(uid, plan.wait)
		return true
	}
	state.due = time.Time{}
	s.mu.Unlock()

	var err error
	if plan.deletion != nil {
		err = s.delete(ctx, state, server, *plan.deletion)
	}
	// A pod that the server will not delete yet still needs its status.
	if plan.status != nil && (plan.deletion == nil || err != nil) {
		err = cmp.Or(s.flush(ctx, state, server, desired, plan.status), err)
	}
	if err == nil {
		s.queue.Forget(uid)
		return true
	}
	if log := s.logFor(server); ctx.Err() == nil && !errors.Is(err, errStale) && s.queue.NumRequeues(uid)%warnEvery == 0 {
		log.Warn("cannot write the pod to the API server; retrying", "error", err)
	} else {
		log.Debug("retrying a write of the pod", "error", err)
	}
	s.queue.AddRateLimited(uid)
	return true
}

// flush writes merged, which is desired laid over the server's status.
func (s *Syncer) flush(ctx context.Context, state *writeState, server *v1.Pod, desired, merged *v1.PodStatus) error {
	var version string
	written, err := s.write(ctx, state, server, merged)
	switch {
	case err == nil:
		version = written.ResourceVersion
		s.refusals.Forget(server.UID)
	case isRefusal(err):
		s.logFor(server).Error("the API server refused the pod's status", "error", err)
		s.queue.AddAfter(server.UID, s.refusals.When(server.UID))
		// Controllers wait for the phase and the conditions, which are rarely at fault.
		written, err = s.write(ctx, state, server, essentials(&server.Status, merged))
	case apierrors.IsNotFound(err):
		s.retryUnlessGone(server.UID)
	}
	if err == nil {
		s.opts.Handler.Written(ctx, written)
	}
	if err != nil && !isRefusal(err) && !apierrors.IsNotFound(err) {
		return err
	}

	s.mu.Lock()
	state.flushed, state.flushedVersion = desired, version
	awaited := state.awaited
	state.awaited = false
	s.mu.Unlock()
	if awaited {
		s.opts.Handler.Flushed(server.UID)
	}
	return nil
}

// write returns the server's copy once that has the status.
func (s *Syncer) write(ctx context.Context, state *writeState, server *v1.Pod, status *v1.PodStatus) (*v1.Pod, error) {
	if sameOwnFields(&server.Status, status) {
		return server, nil
	}
	patch, err := statusPatch(server, status)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	span := StepSpan(ctx, s.opts.Handler.StartSpan(server.UID), "status write")
	defer span.End()
	span.SetAttributes(attribute.String("k8s.pod.status.phase", string(status.Phase)))
	written, err := s.opts.Client.CoreV1().Pods(server.Namespace).
		Patch(ctx, server.Name, types.StrategicMergePatchType, patch, kube.LenientPatch(), "status")
	if apierrors.IsConflict(err) {
		return nil, s.refresh(ctx, state, server)
	}
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
		return nil, fmt.Errorf("patch status: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	state.observeResponse(server, written)
	return written, nil
}

// refresh replaces a stale copy, so that writes go on even while the watch is stuck.
func (s *Syncer) refresh(ctx context.Context, state *writeState, stale *v1.Pod) error {
	pod, err := s.opts.Client.CoreV1().Pods(stale.Namespace).Get(ctx, stale.Name, metav1.GetOptions{})
	switch {
	case isRefusal(err):
		// Without the right to get pods, the watch brings the newer copy.
		return errStale
	case err != nil:
		return fmt.Errorf("get pod: %w", err)
	case pod.UID != stale.UID:
		return apierrors.NewNotFound(v1.Resource("pods"), stale.Name)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	state.observeResponse(stale, pod)
	return errStale
}

// retryUnlessGone retries until the watch confirms that the pod is gone. An API server that has
// just started may tell a node that its pod is not found, because admission looks in a cache.
func (s *Syncer) retryUnlessGone(uid types.UID) { s.queue.AddAfter(uid, s.refusals.When(uid)) }

// isRefusal reports whether the server would refuse the same request again.
func isRefusal(err error) bool {
	return apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsForbidden(err) ||
		apierrors.IsRequestEntityTooLargeError(err)
}

func (s *Syncer) delete(ctx context.Context, state *writeState, pod *v1.Pod, opts metav1.DeleteOptions) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := s.opts.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, opts)
	// A conflict means that the UID precondition failed, because another pod has the name now.
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		s.retryUnlessGone(pod.UID)
		return nil
	}
	if err != nil {
		return fmt.Errorf("delete pod: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	state.deleteRequested = false
	return nil
}
