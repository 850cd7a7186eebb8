package upstream

import (
	"context"
	"math"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/log"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
)

// The reasons of events and statuses, as upstream spells them.
const (
	reasonCreateSuccess  = "ProviderCreateSuccess"
	reasonCreateFailed   = "ProviderCreateFailed"
	reasonUpdateSuccess  = "ProviderUpdateSuccess"
	reasonUpdateFailed   = "ProviderUpdateFailed"
	reasonDeleteSuccess  = "ProviderDeleteSuccess"
	reasonDeleteFailed   = "ProviderDeleteFailed"
	reasonProviderFailed = "ProviderFailed"
	reasonNotFound       = "NotFound"
)

const (
	// pollPeriod is upstream's, for a provider that does not notify.
	pollPeriod = 5 * time.Second
	// appearTimeout is how long a new pod may take to show in the provider's answers.
	appearTimeout = time.Minute
	// deleteRepeatPeriod is the time between calls of DeletePod after the grace period.
	deleteRepeatPeriod = 30 * time.Second
	// tombstoneTimeout is how long after its grace period an ended pod is watched for, as
	// some providers go on showing one.
	tombstoneTimeout = time.Minute
	// usedNameTimeout is how long after a pod's deletion a notification about it may still come.
	usedNameTimeout = time.Hour
	// notificationGap bounds the rate of reads that notifications cause.
	notificationGap = 50 * time.Millisecond
	// drainTimeout is how long a deleted pod's streams get to deliver the rest.
	drainTimeout = time.Second

	// idle is the pause of a worker that has nothing to do until it is told.
	idle = time.Duration(math.MaxInt64)
)

func newBackoff() wait.Backoff {
	return wait.Backoff{Duration: 200 * time.Millisecond, Factor: 2, Jitter: 0.1, Steps: math.MaxInt, Cap: 30 * time.Second}
}

// serve takes the pods of one name through their lives, one after the other.
func (a *adapter) serve(name types.NamespacedName, q *nameQueue) {
	// As upstream, no call comes before the first GetPods has returned. Some providers
	// restore their pods in it, and would not find them earlier.
	for a.ctx.Err() == nil && !a.listed.Load() {
		_ = a.inherit(a.ctx) // List reports the error.
	}
	for a.ctx.Err() == nil {
		a.mu.Lock()
		p := q.pods[0]
		a.mu.Unlock()

		podLog := a.host.Log.With("pod", name.String(), "uid", p.uid)
		w := &podWorker{adapter: a, queue: q, pod: p, updateBackoff: newBackoff()}
		w.run(log.WithLogger(a.ctx, logger{podLog}))
		drainStreams(p)
		a.usedNames.Set(name, nil, usedNameTimeout)

		a.mu.Lock()
		q.pods = q.pods[1:]
		empty := len(q.pods) == 0
		if empty {
			delete(a.queues, name)
		}
		a.mu.Unlock()
		if empty {
			return
		}
	}
}

// podWorker makes the calls about one pod, except those for logs, exec, attach and forwarding.
type podWorker struct {
	adapter *adapter
	queue   *nameQueue
	pod     *trackedPod

	// submission is what the journal was last seen to hold.
	submission provider.Submission
	// createdAt is when the pod was created or adopted.
	createdAt time.Time
	// statusRead is false until an adopted pod's status has come from the provider.
	statusRead bool
	// seen says that the provider has given a status for the pod.
	seen bool
	// applied is the pod that the provider was last brought in line with.
	applied       *v1.Pod
	updateBackoff wait.Backoff
	retryUpdateAt time.Time
	// deletedAt is the time of the last DeletePod that succeeded, and deletedBy its deadline.
	deletedAt, deletedBy time.Time
	// forgotten says that GetPod no longer found the pod when it was last asked.
	forgotten bool
}

// run returns once the provider has nothing of the pod, or the agent stops.
func (w *podWorker) run(ctx context.Context) {
	if pod := w.snapshot().pod; pod != nil {
		w.submission = provider.SubmissionOf(pod)
	}
	backoff := newBackoff()
	for ctx.Err() == nil && w.snapshot().stage != stageDeleted {
		pause, err := w.step(ctx)
		notified := w.queue.notified
		if err != nil && ctx.Err() == nil {
			w.adapter.host.Log.Warn("a call about a pod failed; retrying", "pod", w.pod.name.String(), "uid", w.pod.uid, "error", err)
			// A provider that notifies as it fails must not cut the back-off short.
			pause, notified = backoff.Step(), nil
		} else if pause > 0 {
			backoff = newBackoff()
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		case <-w.queue.desired:
		case <-notified:
			time.Sleep(notificationGap)
		}
	}
}

// step makes the calls that are due, and returns the time until the next ones are.
func (w *podWorker) step(ctx context.Context) (time.Duration, error) {
	w.adapter.mu.Lock()
	s := w.pod.state
	superseded := len(w.queue.pods) > 1
	w.adapter.mu.Unlock()

	switch {
	case s.stage == stageDeleted:
		return 0, nil
	case s.stage == stageDeleting || s.removed || s.finished() && superseded:
		return w.terminate(ctx, s)
	case s.finished():
		// The provider keeps the pod, and so its logs, until Remove.
		return idle, nil
	case !s.stopBy.IsZero() && !w.statusRead:
		// The pod may have ended while no agent ran. Failing that, it is stopped all the same.
		w.statusRead = true
		_ = w.readStatus(ctx, s)
		return 0, nil
	case !s.stopBy.IsZero():
		return w.terminate(ctx, s)
	case s.rejection != nil:
		return idle, nil //nolint:nilerr // Sync returns the rejection.
	case s.stage < stageCreated:
		return w.start(ctx, s)
	}
	return w.follow(ctx, s)
}

func (w *podWorker) markDeleted() {
	w.change(func(*podState) { w.pod.markDeleted() })
	w.adapter.host.Observer.PodChanged(w.pod.uid)
}

func (w *podWorker) snapshot() podState {
	w.adapter.mu.Lock()
	defer w.adapter.mu.Unlock()
	return w.pod.state
}

func (w *podWorker) change(apply func(*podState)) {
	w.adapter.mu.Lock()
	defer w.adapter.mu.Unlock()
	apply(&w.pod.state)
}

func (w *podWorker) advance(next stage) {
	w.change(func(s *podState) {
		s.stage = max(s.stage, next)
		if next == stageCreated {
			s.waiting = nil
			s.nameTaken = false
			w.adapter.host.Observer.PodChanged(w.pod.uid)
		}
	})
}

func (w *podWorker) setWaiting(reason, message string) {
	w.change(func(s *podState) { s.waiting = &v1.ContainerStateWaiting{Reason: reason, Message: message} })
	w.adapter.host.Observer.PodChanged(w.pod.uid)
}

// event does nothing for a pod that left the API server unseen.
func (w *podWorker) event(pod *v1.Pod, warning bool, reason, message string) {
	if pod != nil {
		w.adapter.host.Observer.Event(provider.Event{Pod: pod, Warning: warning, Reason: reason, Message: message})
	}
}
