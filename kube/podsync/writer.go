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

	firstRetry, lastRetry               = 10 * time.Millisecond, 5 * time.Second
	firstRefusedRetry, lastRefusedRetry = time.Second, 5 * time.Minute
)

// errStale says that a write was based on an outdated copy, and that the record
// now has a newer one.
var errStale = errors.New("the pod changed meanwhile")

// Run writes statuses and deletes pods until ctx ends.
func (s *Syncer) Run(ctx context.Context) {
	var running sync.WaitGroup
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
	r := s.records[uid]
	if r == nil {
		s.mu.Unlock()
		s.queue.Forget(uid)
		s.refusals.Forget(uid)
		return true
	}
	if wait := time.Until(r.due); wait > 0 {
		s.mu.Unlock()
		s.queue.AddAfter(uid, wait)
		return true
	}
	r.due = time.Time{}
	known := *r
	s.mu.Unlock()

	var err error
	if known.wantDeleted {
		err = s.delete(ctx, r, known.server)
	}
	// A pod that the server will not delete yet still needs its status.
	if (!known.wantDeleted || err != nil) && known.want != nil && !known.agreed() {
		err = cmp.Or(s.flush(ctx, r, known.server, known.want), err)
	}
	if err == nil {
		s.queue.Forget(uid)
		return true
	}
	// Not each time, or an outage would log a line for each pod every few seconds.
	const warnEvery = 16
	if log := s.logFor(known.server); ctx.Err() == nil && !errors.Is(err, errStale) && s.queue.NumRequeues(uid)%warnEvery == 0 {
		log.Warn("Cannot write the pod to the API server; retrying", "err", err)
	} else {
		log.Debug("Retrying a write of the pod", "err", err)
	}
	s.queue.AddRateLimited(uid)
	return true
}

// flush brings the server's status in line with want.
func (s *Syncer) flush(ctx context.Context, r *record, server *v1.Pod, want *v1.PodStatus) error {
	var agreedAt string
	merged := merge(&server.Status, want)
	written, err := s.write(ctx, r, server, merged)
	switch {
	case err == nil:
		agreedAt = written.ResourceVersion
		s.refusals.Forget(server.UID)
	case isRefusal(err):
		s.logFor(server).Error("The API server refused the pod's status", "err", err)
		s.queue.AddAfter(server.UID, s.refusals.When(server.UID))
		// Controllers wait for the phase and the conditions, which are rarely at fault.
		written, err = s.write(ctx, r, server, essentials(&server.Status, merged))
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
	r.flushed, r.agreedAt = want, agreedAt
	awaited := r.awaited
	r.awaited = false
	s.mu.Unlock()
	if awaited {
		s.opts.Handler.Flushed(server.UID)
	}
	return nil
}

// write returns the server's copy once that has the status.
func (s *Syncer) write(ctx context.Context, r *record, server *v1.Pod, status *v1.PodStatus) (*v1.Pod, error) {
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
		return nil, s.refresh(ctx, r, server)
	}
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
		return nil, fmt.Errorf("patch status: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r.answered(server, written)
	return written, nil
}

// refresh replaces a stale copy, so that writes go on even while the watch is stuck.
func (s *Syncer) refresh(ctx context.Context, r *record, stale *v1.Pod) error {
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
	r.answered(stale, pod)
	return errStale
}

// retryUnlessGone leaves the last word to the watch. An API server that has just
// started tells a node that its pod is not found, as admission looks in a cache.
func (s *Syncer) retryUnlessGone(uid types.UID) { s.queue.AddAfter(uid, s.refusals.When(uid)) }

// isRefusal reports whether the server heard the request and would answer a repeat alike.
func isRefusal(err error) bool {
	return apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsForbidden(err) ||
		apierrors.IsRequestEntityTooLargeError(err)
}

func (s *Syncer) delete(ctx context.Context, r *record, pod *v1.Pod) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := s.opts.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
		GracePeriodSeconds: new(int64(0)),
		Preconditions:      metav1.NewUIDPreconditions(string(pod.UID)),
	})
	// A conflict is the precondition at work: the name is another pod's by now.
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		s.retryUnlessGone(pod.UID)
		return nil
	}
	if err != nil {
		return fmt.Errorf("delete pod: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r.wantDeleted = false
	return nil
}
