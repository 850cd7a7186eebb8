package supervisor

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// stepTimeout is how long Sync and Stop wait for a step, which a hung runtime holds up.
	stepTimeout = 5 * time.Second

	// A step and a save each cost in proportion to the pod's containers, so one of each
	// for every container would make a large pod's start quadratic. A pod with
	// batchOperations in flight therefore waits batchDelay for each of its containers
	// before a step or a save.
	batchOperations = 4
	batchDelay      = 2 * time.Millisecond
)

// stepQueue joins the requests for a pod's next step, and lets one goroutine at a time
// serve them. It never waits for the worker's lock.
type stepQueue struct {
	mu                 sync.Mutex
	requested, serving bool

	// operations counts those in flight, and containers those of the pod.
	operations, containers atomic.Int32
	// delayed says that a timer will make a request.
	delayed atomic.Bool
}

// request reports whether the caller has to start a goroutine to serve it.
func (q *stepQueue) request() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	idle := !q.serving
	q.requested, q.serving = true, true
	return idle
}

// take reports whether there is a request. If not, the serving goroutine must end.
func (q *stepQueue) take() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.serving = q.requested
	q.requested = false
	return q.serving
}

func (q *stepQueue) batchDelay() time.Duration {
	if q.operations.Load() < batchOperations {
		return 0
	}
	return time.Duration(q.containers.Load()) * batchDelay
}

// stepResult is the outcome of a pod's steps so far.
type stepResult struct {
	// status is that of the last step that succeeded, and nil before the first.
	status *provider.Status
	// quiescent says that this step left nothing running, which Suspend waits for.
	quiescent bool
	// err is that of the last step, and failures counts the steps that have failed in a row.
	err      error
	failures int
}

// requestStep asks for a step, which is delayed while the pod has many operations in flight.
// It never blocks, and may be called with the worker locked.
func (w *podWorker) requestStep() {
	delay := w.queue.batchDelay()
	if delay == 0 {
		w.stepNow()
	} else if !w.queue.delayed.Swap(true) {
		time.AfterFunc(delay, func() {
			w.queue.delayed.Store(false)
			w.stepNow()
		})
	}
}

// stepNow is requestStep with no delay.
func (w *podWorker) stepNow() {
	if !w.queue.request() {
		return
	}
	w.supervisor.background(func() {
		for w.supervisor.lifetime.Err() == nil && w.queue.take() {
			w.step()
		}
	})
}

// awaitStep asks for a step, waits for it, and returns the latest status. It is called with
// the worker locked, and unlocks it while it waits.
func (w *podWorker) awaitStep(ctx context.Context) (provider.Status, error) {
	w.stepNow()
	if !w.stalled {
		if w.stepDone == nil {
			w.stepDone = make(chan struct{})
		}
		done := w.stepDone
		w.mu.Unlock()
		select {
		case <-done:
		case <-ctx.Done():
		case <-w.supervisor.lifetime.Done():
		case <-time.After(stepTimeout):
		}
		w.mu.Lock()
		if w.stepDone == done {
			w.stepDone = nil
			w.stalled = true
		}
	}
	switch {
	case w.lastStep.err != nil:
		return provider.Status{}, w.lastStep.err
	case w.lastStep.status == nil:
		return provider.Status{}, errors.New("the state of the pod's containers is not known yet")
	}
	return w.lastStep.status.Clone(), nil
}

// step observes the pod, acts on it, and reports a status that has changed.
func (w *podWorker) step() {
	s := w.supervisor
	w.mu.Lock()
	before := w.lastStep
	if err := w.observe(); err != nil {
		w.failStep(err)
	} else if !w.removed {
		status := w.reconcile()
		w.lastStep = stepResult{status: &status, quiescent: w.quiescent()}
	}
	pod, after := w.checkpoint.Pod, w.lastStep
	w.stalled = false
	awaited := w.stepDone != nil
	if awaited {
		close(w.stepDone)
		w.stepDone = nil
	}
	w.mu.Unlock()

	select {
	case s.stepped <- struct{}{}:
	default:
	}
	changed := !reflect.DeepEqual(before.status, after.status)
	if changed && s.config.OnStatus != nil {
		s.config.OnStatus(pod, *after.status)
	}
	// A Sync or a Stop that awaited this step returns its result, and need not be repeated.
	if !awaited && (changed || (before.err == nil) != (after.err == nil)) {
		s.observer.PodChanged(w.uid)
	}
}

func (w *podWorker) failStep(err error) {
	if w.lastStep.failures == 0 && w.supervisor.lifetime.Err() == nil {
		w.log.Warn("cannot read the state of the pod's containers", "error", err)
	}
	w.stopTimer()
	w.timer = time.AfterFunc(retryDelay(initialRetryDelay, maxRetryDelay, w.lastStep.failures), w.requestStep)
	w.lastStep.err = err
	w.lastStep.failures++
}

// reconcile plans and acts until there is nothing more to do for now.
func (w *podWorker) reconcile() provider.Status {
	if w.checkpoint.terminating() {
		w.trace.Store(nil)
	}
	w.queue.containers.Store(int32(containerCount(w.checkpoint.Pod)))
	w.catchUp()
	w.followNodeIPs()
	w.checkSandbox()
	incomplete := w.refreshSandbox()
	w.failIfInterrupted()
	next := plan(w.planInput(), w.checkpoint.now())
	for len(next.actions) > 0 {
		for _, a := range next.actions {
			a.apply(w)
		}
		next = plan(w.planInput(), w.checkpoint.now())
	}
	if incomplete {
		next.wakeBy(w.checkpoint.now().Add(sandboxRefreshPeriod))
	}
	// The start is over once the containers are ready, and no Sync need follow to say so.
	if !slices.ContainsFunc(next.status.Containers, func(c v1.ContainerStatus) bool { return !c.Ready }) {
		w.trace.Store(nil)
	}
	w.recordProvenTemplates()
	w.logWaitForInputs(next.status)
	if w.supervisor.isStarted() {
		w.runProbes(next.probes)
	}
	w.metrics.dropIfFinished(w.checkpoint)
	// Nothing starts without a save of its own, so a full disk need not hide a pod's
	// status or keep it from stopping.
	if w.mustSave || !next.status.Settling {
		if err := w.save(); err != nil {
			w.log.Error("the pod's record is out of date on disk", "error", err)
			next.wakeBy(w.checkpoint.now().Add(maxRetryDelay))
		}
	}
	w.stopTimer()
	if !next.wakeAt.IsZero() {
		w.timer = time.AfterFunc(next.wakeAt.Sub(w.checkpoint.now()), w.requestStep)
	}
	return next.status
}

func (w *podWorker) stopTimer() {
	if w.timer != nil {
		w.timer.Stop()
	}
}
