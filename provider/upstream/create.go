package upstream

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/provider"
)

// start adopts the pod if the provider has it, and otherwise creates it.
func (w *podWorker) start(ctx context.Context, s podState) (time.Duration, error) {
	existing, err := w.findBeforeStart(ctx, s)
	if err != nil {
		w.setWaiting(reasonProviderFailed, err.Error())
		return 0, err
	}
	switch {
	case existing != nil && (s.stage == stageClaimed || isSamePod(existing, s.pod)):
		w.createdAt = time.Now()
		w.advance(stageCreated)
		return 0, nil
	case existing != nil:
		return w.deletePredecessor(ctx, s, existing)
	}
	w.change(func(s *podState) { s.nameTaken = false })

	if w.submission.Stage == provider.Submitted || hasRun(s.status) {
		if s.pod.Spec.RestartPolicy == v1.RestartPolicyNever {
			w.markLost()
			return 0, nil
		}
		w.change(func(s *podState) { s.status = &v1.PodStatus{Phase: v1.PodPending} })
	}
	return 0, w.create(ctx, s)
}

func (w *podWorker) findBeforeStart(ctx context.Context, s podState) (*v1.Pod, error) {
	a := w.adapter
	a.mu.Lock()
	mayExist := s.stage == stageClaimed || s.nameTaken || a.inherited == nil || a.inheritedNames.Has(w.pod.name)
	a.mu.Unlock()
	if mayExist {
		return a.backend.findPod(ctx, w.pod.name)
	}
	// Nothing is known to have the name, so an error means "not found", as it does upstream.
	existing, _ := a.backend.getPod(ctx, w.pod.name)
	return existing, nil
}

// deletePredecessor deletes an earlier pod of this name, which left the API server while no
// agent ran.
func (w *podWorker) deletePredecessor(ctx context.Context, s podState, predecessor *v1.Pod) (time.Duration, error) {
	if !s.nameTaken {
		// The agent's copy of the pod may be older than an earlier agent's claim.
		if claimed, err := w.swapSubmission(ctx, s.pod, provider.Submission{}); claimed || err != nil {
			return 0, err
		}
		w.change(func(s *podState) { s.nameTaken = true })
		w.adapter.usedNames.Set(w.pod.name, nil, usedNameTimeout)
		w.setWaiting(reasonCreating, "Waiting for the provider to delete an earlier pod of this name")
	}
	if time.Since(w.deletedAt) >= deleteRepeatPeriod {
		by := time.Now()
		if w.deletedAt.IsZero() {
			by = by.Add(v1.DefaultTerminationGracePeriodSeconds * time.Second)
		}
		if err := w.callDelete(ctx, predecessor, by); err != nil && !isNotFound(err) {
			return 0, err
		}
		w.deletedAt = time.Now()
	}
	return deletionPollPause(w.deletedAt), nil
}

// swapSubmission records next. It reports whether an earlier attempt's submission was
// found instead, in which case the pod may exist already.
func (w *podWorker) swapSubmission(ctx context.Context, pod *v1.Pod, next provider.Submission) (claimed bool, err error) {
	found, err := w.adapter.host.Journal.Swap(ctx, pod, w.submission, next)
	if err != nil {
		return false, err
	}
	w.submission = found
	if found.Stage != "" {
		w.advance(stageClaimed)
	}
	return found != next, nil
}

func (w *podWorker) create(ctx context.Context, s podState) error {
	pod, err := w.podForProvider(ctx, s)
	if err != nil {
		w.setWaiting(reasonConfigError, err.Error())
		return err
	}
	pod.Status = v1.PodStatus{Phase: v1.PodPending, QOSClass: pod.Status.QOSClass}
	if w.submission.Stage == "" {
		attempt := provider.Submission{Stage: provider.Submitting, Detail: string(uuid.NewUUID())}
		if claimed, err := w.swapSubmission(ctx, s.pod, attempt); claimed || err != nil {
			return err
		}
	}
	stopped := false
	w.change(func(s *podState) {
		stopped = !s.stopBy.IsZero()
		s.unconfirmed = nil
		if _, used := w.adapter.usedNames.Get(w.pod.name); used {
			s.staleUntil = time.Now().Add(appearTimeout)
		}
	})
	if stopped {
		return nil
	}

	w.deletedAt = time.Time{}
	backend := w.adapter.backend
	err = backend.call(ctx, longTimeout, func(ctx context.Context) error { return backend.provider.CreatePod(ctx, pod) })
	switch {
	case err == nil:
		w.event(s.pod, false, reasonCreateSuccess, "The provider has created the pod")
		w.applied = s.pod
		w.createdAt = time.Now()
		w.statusRead = true
		w.advance(stageCreated)
		return nil
	case ctx.Err() != nil:
		return err
	}
	w.event(s.pod, true, reasonCreateFailed, err.Error())
	w.setWaiting(reasonProviderFailed, err.Error())
	if isInvalidInput(err) {
		w.change(func(now *podState) {
			if sameForProvider(now.pod, s.pod) {
				now.rejection = &provider.Rejection{Reason: reasonProviderFailed, Message: err.Error()}
			}
		})
		w.adapter.host.Observer.PodChanged(w.pod.uid)
	}
	return err
}

// podForProvider returns a copy of the pod with its environment resolved.
func (w *podWorker) podForProvider(ctx context.Context, s podState) (*v1.Pod, error) {
	pod := s.podWithStatus()
	if w.adapter.options.SkipDownwardAPIResolution {
		return pod, nil
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	resolver := envResolver{inputs: s.inputs, warn: func(reason, message string) { w.event(s.pod, true, reason, message) }}
	return pod, resolver.resolvePod(ctx, pod)
}
