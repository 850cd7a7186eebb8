package supervisor

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Suspend implements provider.Suspender. Critical pods, such as the network's, stop
// after the others and have the last sixth of the time.
func (s *Supervisor) Suspend(ctx context.Context, by time.Time) error {
	s.suspended.Store(true)
	s.observer.NodeChanged()
	ordinaryBy := by.Add(-time.Until(by) / 6)
	// A pod that even SIGKILL cannot end must not use up the critical pods' time.
	ordinary, cancel := context.WithDeadline(ctx, ordinaryBy.Add(2*minGracePeriod))
	defer cancel()
	_ = s.suspend(ordinary, false, ordinaryBy) // the second round waits for these too
	if volumes, ok := s.config.Runtime.(VolumeSuspender); ok {
		volumes.SuspendVolumes(ordinary)
	}
	return s.suspend(ctx, true, by)
}

func (s *Supervisor) suspend(ctx context.Context, includeCritical bool, by time.Time) error {
	var chosen []*podWorker
	for _, w := range s.allWorkers() {
		w.mu.Lock()
		if includeCritical || !podspec.IsCritical(w.checkpoint.Pod) {
			w.suspend(by)
			chosen = append(chosen, w)
		}
		w.mu.Unlock()
	}
	for slices.ContainsFunc(chosen, (*podWorker).stillActive) {
		select {
		case <-s.stepped:
		case <-s.lifetime.Done():
			return errors.New("the supervisor has stopped")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (w *podWorker) suspend(by time.Time) {
	by = earlier(w.checkpoint.steadyDeadline(by), w.checkpoint.now().Add(GracePeriod(w.checkpoint.Pod)))
	switch {
	case w.checkpoint.terminating():
		beginTermination{by}.apply(w)
	case w.suspendBy.IsZero():
		w.suspendBy = by
	}
	w.lastStep.quiescent = false
	w.stepNow()
}

// stillActive goes by the last step. Between steps, a start may have ended whose container
// is not in the checkpoint yet.
func (w *podWorker) stillActive() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return !w.lastStep.quiescent && !w.removed
}

// quiescent reports whether nothing of the pod runs, or is being started or removed.
func (w *podWorker) quiescent() bool {
	for key, state := range w.operations {
		// A container's removal waits for its other operations, such as the signal that ended it.
		if state.running && key.container != "" {
			return false
		}
	}
	return w.checkpoint.Finished || !w.checkpoint.anyAlive() && !w.checkpoint.terminating()
}
