package upstream

import (
	"context"
	"errors"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
)

// follow reads the status of a pod that the provider has, and passes on changes of its spec.
func (w *podWorker) follow(ctx context.Context, s podState) (time.Duration, error) {
	polled := !w.adapter.backend.notifies || s.mustPoll
	var readErr, journalErr error
	if polled || s.unconfirmed != nil || !w.statusRead && s.notifications == 0 {
		readErr = w.readStatus(ctx, s)
	}
	if w.submission.Stage != provider.Submitted {
		_, journalErr = w.swapSubmission(ctx, s.pod, provider.Submission{Stage: provider.Submitted, Detail: w.pod.name.String()})
	}
	pause := w.updateIfDue(ctx)
	if polled {
		pause = min(pause, wait.Jitter(pollPeriod, 0.1))
	}
	return pause, errors.Join(readErr, journalErr)
}

// readStatus asks the provider for the pod's status, and fails a pod that it has lost.
func (w *podWorker) readStatus(ctx context.Context, before podState) error {
	a := w.adapter
	status, err := a.backend.getStatus(ctx, w.pod.name)
	if err != nil {
		return err
	}
	w.statusRead = true
	missing := status == nil
	w.seen = w.seen || !missing
	if notified := before.unconfirmed; notified != nil && w.believes(notified, status, before) {
		status = notified
	}

	lost := false
	w.change(func(s *podState) {
		if s.unconfirmed == before.unconfirmed {
			s.unconfirmed = nil
		}
		if s.notifications != before.notifications {
			return
		}
		if status != nil && (status.Phase != "" || !a.backend.notifies) {
			a.setStatus(w.pod, status)
		}
		appeared := s.status.Phase == v1.PodRunning || time.Since(w.createdAt) > appearTimeout
		lost = missing && appeared && s.stopBy.IsZero() && s.unconfirmed == nil
	})
	if lost {
		w.markLost()
	}
	return nil
}

// believes reports whether to take a notification without a UID although the read did not
// confirm it. That is needed as a provider may forget a pod when it ends, or store no status.
func (w *podWorker) believes(notified, read *v1.PodStatus, s podState) bool {
	_, nameWasUsed := w.adapter.usedNames.Get(w.pod.name)
	switch {
	case s.pod == nil:
		return read == nil
	case predates(notified, s.pod):
		return false
	case read == nil:
		return w.seen || !nameWasUsed
	case len(read.ContainerStatuses) > 0 || hasRun(read):
		return false
	}
	// Only its times can tell the pod's end from that of an earlier pod.
	return !nameWasUsed || !provider.IsTerminal(notified.Phase) || notified.StartTime != nil && !notified.StartTime.Before(&s.pod.CreationTimestamp)
}

// markLost fails a pod that the provider no longer has, with upstream's exit code.
func (w *podWorker) markLost() {
	const message = "The provider no longer has the pod"
	exit := &v1.ContainerStateTerminated{ExitCode: -137, Reason: reasonNotFound, Message: message}
	w.change(func(s *podState) { w.adapter.setStatus(w.pod, failed(s.status, reasonNotFound, message, exit)) })
}

// updateIfDue has a back-off of its own, so that a failing UpdatePod delays no status.
func (w *podWorker) updateIfDue(ctx context.Context) time.Duration {
	s := w.snapshot()
	if s.finished() || !s.stopBy.IsZero() || w.applied != nil && sameForProvider(w.applied, s.pod) {
		return idle
	}
	if pause := time.Until(w.retryUpdateAt); pause > 0 {
		return pause
	}
	err := w.update(ctx, s)
	if err != nil && ctx.Err() == nil {
		w.event(s.pod, true, reasonUpdateFailed, err.Error())
	}
	if err != nil && !isInvalidInput(err) {
		pause := w.updateBackoff.Step()
		w.retryUpdateAt = time.Now().Add(pause)
		return pause
	}
	w.applied = s.pod
	w.updateBackoff = newBackoff()
	return idle
}

func (w *podWorker) update(ctx context.Context, s podState) error {
	backend := w.adapter.backend
	pod, err := w.podForProvider(ctx, s)
	if err != nil {
		return err
	}
	existing, err := backend.findPod(ctx, w.pod.name)
	if existing == nil {
		return err
	}
	if !w.adapter.options.SkipDownwardAPIResolution {
		sortEnv(existing)
	}
	if sameForProvider(existing, pod) {
		return nil
	}
	// A provider may hand this status back, so it must be the latest.
	pod.Status = w.snapshot().podWithStatus().Status
	if err := backend.call(ctx, longTimeout, func(ctx context.Context) error { return backend.provider.UpdatePod(ctx, pod) }); err != nil {
		return err
	}
	w.event(s.pod, false, reasonUpdateSuccess, "The provider has updated the pod")
	return nil
}

// sameForProvider compares the fields whose change upstream passes on to a provider.
func sameForProvider(a, b *v1.Pod) bool {
	same := equality.Semantic.DeepEqual
	return same(a.Spec.Containers, b.Spec.Containers) &&
		same(a.Spec.InitContainers, b.Spec.InitContainers) &&
		same(a.Spec.EphemeralContainers, b.Spec.EphemeralContainers) &&
		same(a.Spec.ActiveDeadlineSeconds, b.Spec.ActiveDeadlineSeconds) &&
		same(a.Spec.Tolerations, b.Spec.Tolerations) &&
		same(a.Labels, b.Labels) &&
		same(a.Annotations, b.Annotations)
}
