package supervisor

import (
	"fmt"
	"time"
)

// action is one step of a decision. It is applied with the worker locked, and never waits.
type action interface {
	apply(w *podWorker)
}

// startOp starts an operation in the background.
type startOp struct {
	opKey
	// after names the container whose start in flight this start has to follow, if any.
	after string
}

func (a startOp) apply(w *podWorker) { w.startOperation(a) }

// cancelOp asks an operation in flight to give up.
type cancelOp struct{ opKey }

func (a cancelOp) apply(w *podWorker) {
	state := w.operations[a.opKey]
	state.cancelled = true
	state.cancel()
	w.operations[a.opKey] = state
}

// forgetOp drops the failures of an operation that is no longer wanted.
type forgetOp struct{ opKey }

func (a forgetOp) apply(w *podWorker) { delete(w.operations, a.opKey) }

// beginTermination starts the pod's termination, or brings its deadline forward.
type beginTermination struct{ by time.Time }

func (a beginTermination) apply(w *podWorker) {
	if !w.checkpoint.Finished && (!w.checkpoint.terminating() || a.by.Before(w.checkpoint.TerminateBy)) {
		w.checkpoint.TerminateBy = a.by
		w.mustSave = true
	}
}

// beginStop decides that a live container is to stop.
type beginStop struct {
	container string
	progress  stopProgress
	message   string
}

func (a beginStop) apply(w *podWorker) {
	w.checkpoint.current(a.container).Stopping = &a.progress
	w.mustSave = true
	w.event(a.container, "Killing", a.message)
}

// passStartup marks a container that has no startup probe as started.
type passStartup struct{ container string }

func (a passStartup) apply(w *podWorker) {
	w.checkpoint.current(a.container).StartupPassed = true
	w.mustSave = true
}

// passReadiness makes a container that has no readiness probe ready.
type passReadiness struct{ container string }

func (a passReadiness) apply(w *podWorker) {
	w.checkpoint.current(a.container).Ready = true
	w.mustSave = true
}

// reportBackOff records the event of a CrashLoopBackOff, once for each run.
type reportBackOff struct{ container string }

func (a reportBackOff) apply(w *podWorker) {
	w.checkpoint.current(a.container).BackOffReported = true
	w.warning(a.container, "BackOff",
		fmt.Sprintf("Back-off restarting failed container %s in pod %s", a.container, formatPod(w.checkpoint.Pod)))
}

// reportPullBackOff turns ErrImagePull into ImagePullBackOff.
type reportPullBackOff struct{ opKey }

func (a reportPullBackOff) apply(w *podWorker) {
	state := w.operations[a.opKey]
	notice := fmt.Sprintf("Back-off pulling image %q", state.image)
	state.message = fmt.Sprintf("%s: %s: %s", notice, state.reason, state.message)
	state.reason = "ImagePullBackOff"
	w.operations[a.opKey] = state
	w.event(a.container, "BackOff", notice)
	w.warning(a.container, "Failed", "Error: "+state.reason)
}

// finish records that nothing of the pod runs, or ever will.
type finish struct{}

func (finish) apply(w *podWorker) {
	w.checkpoint.Finished = true
	w.mustSave = true
	w.inputs = nil
}
