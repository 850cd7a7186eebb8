package supervisor

import (
	"reflect"

	"github.com/vkubelet/vkubelet/provider"
)

// Reconnected implements provider.OfflineRunner.
func (s *Supervisor) Reconnected() {
	for _, w := range s.allWorkers() {
		w.reconnected.Store(true)
		w.requestStep()
	}
}

// RetryPulls makes the containers that wait for an image try again at once, as when
// one has been imported. It never blocks.
func (s *Supervisor) RetryPulls() {
	for _, w := range s.allWorkers() {
		w.imagesAdded.Store(true)
		w.requestStep()
	}
}

// RetryMounts makes the pods that wait for a volume try again at once, as when its driver has come. It never blocks.
func (s *Supervisor) RetryMounts() {
	for _, w := range s.allWorkers() {
		s.background(func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			if _, tried := w.operations[opKey{kind: opMount}]; tried {
				w.retryNow(func(kind opKind, _ opState) bool { return kind == opMount })
				w.requestStep()
			}
		})
	}
}

// sameInputs reports whether a and b have the same source. Values that == would panic on are
// told apart only by their type and by LastKnown.
func sameInputs(a, b provider.Inputs) bool {
	if reflect.TypeOf(a) != reflect.TypeOf(b) || a.LastKnown() != b.LastKnown() {
		return false
	}
	return !reflect.ValueOf(a).Comparable() || a == b
}

// isOffline reports whether the pod has to do without the cluster for now.
func (w *podWorker) isOffline() bool {
	return w.inputs != nil && w.inputs.LastKnown() || w.supervisor.isOffline()
}

// catchUp ends the waits that an outage or a missing image has caused, if that is over. Each step calls it.
func (w *podWorker) catchUp() {
	if w.imagesAdded.Swap(false) {
		w.retryNow(isStart)
	}
	reconnected := w.reconnected.Swap(false)
	if w.inputs == nil || w.inputs.LastKnown() || w.checkpoint.terminating() {
		return
	}
	if reconnected {
		w.retryNow(func(_ opKind, state opState) bool { return state.offline })
		w.renewVolumes()
	}
	for _, history := range w.checkpoint.Containers {
		// The container has probably been failing for want of its token or of the API server.
		if run := history.Current; run != nil && run.Offline && (reconnected || !w.supervisor.isOffline()) {
			run.Offline = false
			run.ResetBackOff = true
			w.dirty = true
			w.renewVolumes()
		}
	}
}

// cancelFetches gives up the mounts and starts in flight, which may be waiting on a dead uplink. The next step begins them again.
func (w *podWorker) cancelFetches() {
	for key, state := range w.operations {
		if state.running && (key.kind == opMount || key.kind == opStart) {
			cancelOp{key}.apply(w)
		}
	}
}

// retryNow clears the back-off of the chosen mounts and starts. One that is in flight is tried again at once if it fails.
func (w *podWorker) retryNow(chosen func(opKind, opState) bool) {
	for key, state := range w.operations {
		setsUp := key.kind == opMount || key.kind == opStartSandbox || key.kind == opStart
		if !setsUp || !chosen(key.kind, state) {
			continue
		}
		if state.running {
			state.retryAtOnce = true
			w.operations[key] = state
		} else {
			delete(w.operations, key)
		}
	}
}

func isStart(kind opKind, _ opState) bool { return kind == opStart }
