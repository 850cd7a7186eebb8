package upstream

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// terminate has the provider delete the pod, and watches until it has.
func (w *podWorker) terminate(ctx context.Context, s podState) (time.Duration, error) {
	if s.stopBy.IsZero() {
		w.change(func(s *podState) { s.stopBy = time.Now() })
		return 0, nil
	}
	overdue := !time.Now().Before(s.stopBy)
	repeat := !w.forgotten && (s.stopBy.Before(w.deletedBy) || overdue && w.forceIsDue(s))
	var deleteErr error
	if s.stage < stageDeleting || repeat {
		if deleteErr = w.requestDeletion(ctx, s); isNotFound(deleteErr) {
			w.markDeleted()
			return 0, nil
		}
	}

	backend := w.adapter.backend
	if s = w.snapshot(); !s.finished() && (!backend.notifies || s.unconfirmed != nil || overdue) {
		_ = w.readStatus(ctx, s) // Whether the pod is gone is asked below.
	}
	existing, err := backend.findPod(ctx, w.pod.name)
	// With the pod gone, the error was the provider's way to say "not found".
	if deleteErr != nil && (existing != nil || err != nil) && !errors.Is(deleteErr, context.Canceled) {
		w.event(s.pod, true, reasonDeleteFailed, deleteErr.Error())
	}
	if err != nil {
		return 0, errors.Join(deleteErr, err)
	}
	w.forgotten = existing == nil
	s = w.snapshot()
	// A provider that notifies may forget a pod before it tells of its end.
	awaitsNotification := backend.notifies && s.status.Phase == v1.PodRunning && !overdue
	isTombstone := deleteErr == nil && s.finished() && time.Since(s.stopBy) > tombstoneTimeout && w.deletedAt.After(s.stopBy)
	if existing == nil && !awaitsNotification || isTombstone {
		w.markDeleted()
		return 0, nil
	}
	if w.forgotten {
		return time.Until(s.stopBy), nil
	}
	pause := deletionPollPause(w.deletedAt)
	if !overdue {
		pause = min(pause, time.Until(s.stopBy))
	}
	return pause, deleteErr
}

// forceIsDue reports whether a pod that has outstayed its grace period needs another DeletePod.
func (w *podWorker) forceIsDue(s podState) bool {
	return !s.finished() && w.deletedAt.Before(s.stopBy) || time.Since(w.deletedAt) >= deleteRepeatPeriod
}

// deletionPollPause grows with the time since DeletePod.
func deletionPollPause(deletedAt time.Time) time.Duration {
	return min(max(time.Since(deletedAt)/2, 2*notificationGap), pollPeriod)
}

// podToDelete returns the pod that upstream would pass to DeletePod: the API server's while
// a container runs, and the provider's own otherwise or if the first call was not enough.
func (w *podWorker) podToDelete(ctx context.Context, s podState) (*v1.Pod, error) {
	isRunning := func(c v1.ContainerStatus) bool { return c.State.Running != nil }
	outstayed := s.stage == stageDeleting && !time.Now().Before(w.deletedBy)
	if s.pod != nil && !outstayed && slices.ContainsFunc(s.status.ContainerStatuses, isRunning) {
		return s.podWithStatus(), nil
	}
	pod, err := w.adapter.backend.findPod(ctx, w.pod.name)
	switch {
	case pod != nil || err != nil:
		return pod, err
	case s.stage == stageCreated && !s.finished():
		// A provider that reads from a cache may not show a new pod yet.
		return s.podWithStatus(), nil
	}
	return nil, errdefs.NotFound("the provider has no such pod")
}

// requestDeletion calls DeletePod. A shorter grace period interrupts the call.
func (w *podWorker) requestDeletion(ctx context.Context, s podState) error {
	pod, err := w.podToDelete(ctx, s)
	if err != nil {
		return err
	}
	deleteCtx, interrupt := context.WithCancel(ctx)
	defer interrupt()
	var by time.Time
	w.change(func(s *podState) {
		s.interruptDelete = interrupt
		by = s.stopBy
	})
	err = w.callDelete(deleteCtx, pod, by)
	w.change(func(s *podState) { s.interruptDelete = nil })
	if err != nil {
		return cmp.Or(deleteCtx.Err(), err)
	}
	if s.stage < stageDeleting {
		w.event(s.pod, false, reasonDeleteSuccess, "The provider has accepted the pod's deletion")
	}
	w.deletedAt = time.Now()
	w.deletedBy = by
	w.advance(stageDeleting)
	return nil
}

// callDelete gives the provider what is left of the grace period. It modifies pod.
func (w *podWorker) callDelete(ctx context.Context, pod *v1.Pod, by time.Time) error {
	grace := max(time.Until(by), 0)
	pod.DeletionTimestamp = &metav1.Time{Time: by}
	pod.DeletionGracePeriodSeconds = new(int64(math.Ceil(grace.Seconds())))
	backend := w.adapter.backend
	timeout := min(grace, idle-longTimeout) + longTimeout
	return backend.call(ctx, timeout, func(ctx context.Context) error { return backend.provider.DeletePod(ctx, pod) })
}
