package supervisor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// opKey names an operation: something slow that is done in the background to a pod, or
// to one of its containers. At most one of each key is in flight.
type opKey struct {
	kind      opKind
	container string
}

// opKind is worded for events and logs.
type opKind string

const (
	opMount        opKind = "mount volumes"
	opStartSandbox opKind = "start sandbox"
	opStart        opKind = "start container"
	opPostStart    opKind = "postStart hook"
	opResize       opKind = "resize container"
	opPreStop      opKind = "preStop hook"
	opSignal       opKind = "signal container"
	opKill         opKind = "kill container"
	opRemove       opKind = "remove container"
	opStopSandbox  opKind = "stop sandbox"
	opResetSandbox opKind = "replace sandbox"
)

// repeatable reports whether doing the operation twice has no visible effect.
func (k opKind) repeatable() bool { return k == opMount || k == opRemove || k == opStopSandbox }

// opState is kept while an operation is in flight, or has failed and not yet succeeded.
type opState struct {
	running, cancelled bool
	cancel             context.CancelFunc
	// image is the one that a start was tried with.
	image string
	// failedImage is WaitError.Image.
	failedImage string
	// created and launched keep a start in order with the pod's others.
	created, launched *startBarrier

	failures          int
	reason, message   string
	failedAt, retryAt time.Time
	// inputUnread says that the last failure was a provider.ErrUnread.
	inputUnread bool
	// offline says that the last try began or failed in an outage.
	offline bool
	// retryAtOnce says that a failure of the try in flight gets no back-off, as its likely cause is gone.
	retryAtOnce bool
}

const (
	initialRetryDelay = 500 * time.Millisecond
	maxRetryDelay     = 10 * time.Second

	// Registries count requests, so pulls back off as the kubelet's do.
	initialPullRetryDelay = 10 * time.Second
	maxPullRetryDelay     = 5 * time.Minute
	// pullErrorShown is how long ErrImagePull shows before ImagePullBackOff.
	pullErrorShown = 3 * time.Second

	// slowAfter is how long an operation may take before the pod gets an event about it.
	slowAfter = 15 * time.Second
)

// opFunc does an operation with the worker unlocked. If it succeeds, commit, unless nil,
// is then called with the worker locked, to put the result in the checkpoint.
type opFunc func(ctx context.Context) (commit func(), err error)

// prepare captures what an operation needs while the worker is locked.
func (w *podWorker) prepare(key opKey, ctr PodContainer) opFunc {
	switch key.kind {
	case opMount:
		return w.mountVolumes()
	case opStartSandbox:
		return w.supervisor.limiters.startSandbox.limit(w.startSandbox())
	case opStopSandbox:
		return w.supervisor.limiters.stopSandbox.limit(w.stopSandbox())
	case opResetSandbox:
		return w.supervisor.limiters.stopSandbox.limit(w.resetSandbox())
	case opStart:
		return w.startContainer(ctr)
	case opPostStart:
		return w.postStart(ctr)
	case opResize:
		return w.resize(ctr)
	case opPreStop:
		return w.preStop(ctr)
	case opSignal:
		return w.signal(ctr)
	case opKill:
		return w.kill(ctr)
	default:
		return w.supervisor.limiters.remove.limit(w.removeContainer(ctr))
	}
}

func (w *podWorker) startOperation(op startOp) {
	ctx, cancel := context.WithCancel(w.supervisor.lifetime)
	key := op.opKey
	ctr, _ := findContainer(w.checkpoint.Pod, key.container)
	state := w.operations[key]
	state.running = true
	state.cancel = cancel
	state.offline = w.isOffline()
	if key.kind == opStart {
		previous := w.operations[opKey{opStart, op.after}]
		state.image = ctr.Image
		state.created = newStartBarrier(previous.created)
		state.launched = newStartBarrier(previous.launched)
	}
	w.operations[key] = state

	pod, do := w.checkpoint.Pod, w.trace.withSpan(key, w.prepare(key, ctr))
	w.queue.operations.Add(1)
	w.supervisor.background(func() {
		defer cancel()
		<-w.supervisor.started
		stopWarning := w.warnIfSlow(pod, key, state.launched)
		commit, err := do(ctx)
		stopWarning()
		w.queue.operations.Add(-1)

		w.mu.Lock()
		defer w.mu.Unlock()
		if err != nil && ctx.Err() == nil && !w.operations[key].retryAtOnce {
			w.failOperation(key, err)
		} else {
			delete(w.operations, key)
		}
		if err == nil && commit != nil {
			commit()
			w.dirty = true
			w.mustSave = w.mustSave || !key.kind.repeatable()
		}
		if key.kind == opStart {
			// No plan may see that the start is over without seeing what it started.
			w.changes.add(key.container)
		}
		w.requestStep()
	})
}

// warnIfSlow records an event about a slow operation, unless stop comes first. A hook takes
// as long as the pod likes, and a start may be a pull, so for these the event is no warning.
func (w *podWorker) warnIfSlow(pod *v1.Pod, key opKey, launch *startBarrier) (stop func()) {
	event := provider.Event{
		Pod: pod, Container: key.container, Reason: "Waiting",
		Warning: key.kind != opStart && key.kind != opPostStart && key.kind != opPreStop,
		Message: fmt.Sprintf("The step %q has not finished after %s", key.kind, slowAfter),
	}
	done, stop := context.WithCancel(w.supervisor.lifetime)
	go func() {
		// A start that only waits for another is not slow itself.
		if launch.wait(done) != nil || !sleep(done, slowAfter) {
			return
		}
		if err := w.runtime.Unreachable(); err != nil {
			event.Warning = true
			event.Message += ": " + err.Error()
		}
		w.supervisor.recordEvent(event)
	}()
	return stop
}

// sleep reports whether ctx outlasted the pause.
func sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-time.After(pause):
		return true
	case <-ctx.Done():
		return false
	}
}

func (w *podWorker) failOperation(key opKey, err error) {
	tried := w.operations[key]
	state := opState{image: tried.image, failures: tried.failures + 1, failedAt: w.checkpoint.now(), reason: "CreateContainerError", message: err.Error()}
	state.inputUnread = errors.Is(err, provider.ErrUnread)
	state.offline = tried.offline || state.inputUnread || w.isOffline()
	eventRecorded := false
	if wait, ok := errors.AsType[*WaitError](err); ok {
		state.reason = wait.Reason
		state.failedImage = wait.Image
		eventRecorded = wait.EventRecorded
	}
	delay := retryDelay(initialRetryDelay, maxRetryDelay, tried.failures)
	if state.reason == ReasonImagePull {
		delay = retryDelay(initialPullRetryDelay, maxPullRetryDelay, tried.failures)
	}
	state.retryAt = state.failedAt.Add(delay)
	w.operations[key] = state

	level := slog.LevelWarn
	if state.message == tried.message {
		level = slog.LevelDebug
	}
	w.log.Log(w.supervisor.lifetime, level, "pod step failed; it will be retried", "step", key.kind, "container", key.container, "error", err)
	switch {
	case key.kind == opMount:
		// Restarts no longer wait for the renewal, and use the files that are there.
		w.volumes.renewed = w.volumes.tried.renewal
		w.warning("", "FailedMount", state.message)
	case state.reason == ReasonNetworkNotReady:
		w.warning("", state.reason, state.message)
	case key.kind == opStartSandbox:
		w.warning("", "FailedCreatePodSandBox", "Failed to create pod sandbox: "+state.message)
	case key.kind == opStart && eventRecorded:
		w.warning(key.container, "Failed", "Error: "+state.reason)
	case key.kind == opStart:
		w.warning(key.container, "Failed", "Error: "+state.message)
	case key.kind == opResize:
		// The agent reports it, from the status.
	default:
		w.warning("", "FailedKillPod", "error killing pod: "+state.message)
	}
}

// retryDelay doubles with each earlier failure.
func retryDelay(initial, limit time.Duration, failures int) time.Duration {
	return min(initial<<min(failures, 16), limit)
}

func (w *podWorker) signal(ctr PodContainer) opFunc {
	current := w.checkpoint.current(ctr.Name)
	id, signal := w.container(ctr, current).ID, ctr.stopSignal(current.StopSignal)
	return func(ctx context.Context) (func(), error) {
		err := w.runtime.Signal(ctx, id, signal)
		return func() { current.Stopping.SignalledAt = w.checkpoint.now() }, err
	}
}

func (w *podWorker) kill(ctr PodContainer) opFunc {
	current := w.checkpoint.current(ctr.Name)
	id := w.container(ctr, current).ID
	return func(ctx context.Context) (func(), error) {
		err := w.runtime.Signal(ctx, id, syscall.SIGKILL)
		return func() { current.Stopping.Killed = true }, err
	}
}

func (w *podWorker) removeContainer(ctr PodContainer) opFunc {
	ended := w.checkpoint.current(ctr.Name)
	container := w.container(ctr, ended)
	return func(ctx context.Context) (func(), error) {
		err := w.runtime.RemoveContainer(ctx, container)
		return func() { ended.Removed = true }, err
	}
}

func (w *podWorker) resize(ctr PodContainer) opFunc {
	current := w.checkpoint.current(ctr.Name)
	container := w.container(ctr, current)
	return func(ctx context.Context) (func(), error) {
		err := w.runtime.Resize(ctx, container)
		return func() { current.Resources = ctr.Resources }, err
	}
}

// slotTimeout is how long an operation keeps its slot. One that takes longer is waiting
// for something other than the processor, such as a CNI plugin's server.
const slotTimeout = time.Second

// burstLimiter lets a few pods at a time do one kind of operation, in order of arrival.
// In a burst the first pods are then done early, instead of all of them at the end.
type burstLimiter struct {
	slots *semaphore.Weighted
}

// limiters holds one for each kind of operation. There is none for a pull or a hook, which may take any time.
type limiters struct {
	startSandbox, launch, remove, stopSandbox burstLimiter
}

func newLimiters() limiters {
	// There is more than one slot a core, as operations also wait for the disk and the kernel.
	slots := int64(3 * runtime.GOMAXPROCS(0))
	return limiters{newBurstLimiter(slots), newBurstLimiter(slots), newBurstLimiter(slots), newBurstLimiter(slots)}
}

func newBurstLimiter(slots int64) burstLimiter { return burstLimiter{semaphore.NewWeighted(slots)} }

func (l burstLimiter) acquire(ctx context.Context) (release func(), err error) {
	if err := l.slots.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	releaseOnce := sync.OnceFunc(func() { l.slots.Release(1) })
	timeout := time.AfterFunc(slotTimeout, releaseOnce)
	return func() {
		timeout.Stop()
		releaseOnce()
	}, nil
}

// limit makes the whole of an operation hold a slot.
func (l burstLimiter) limit(do opFunc) opFunc {
	return func(ctx context.Context) (func(), error) {
		release, err := l.acquire(ctx)
		if err != nil {
			return nil, err
		}
		defer release()
		return do(ctx)
	}
}
