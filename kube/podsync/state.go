package podsync

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// Intermediate statuses are debounced for shortDebounce, or for longDebounce if nobody waits for what they change.
	shortDebounce, longDebounce = time.Second, 15 * time.Second
	// firstStatusSpacing spreads out the first statuses of a burst of pods, which say only
	// that a start has begun. Most are then replaced by the one that says Ready.
	firstStatusSpacing = 200 * time.Millisecond
)

// writeState is what the API server has of one pod, and what it should have. Its methods
// make every decision, with no I/O and no clock. Syncer.mu guards it; what it points to never changes.
type writeState struct {
	// server is the newest copy known. While aheadOfWatch is set, it came in a response.
	server       *v1.Pod
	aheadOfWatch bool

	desired *v1.PodStatus
	// due is when desired must be written. It is zero when no new status is waiting.
	due time.Time
	// flushed is the last desired status that the server took or refused.
	flushed *v1.PodStatus
	// flushedVersion is the resource version at which the server had flushed. A server
	// drops the fields that it does not know, so comparing statuses is not enough.
	flushedVersion string
	// awaited asks for Handler.Flushed after the next flush.
	awaited bool

	deleteRequested bool
}

// writePlan is what to do about a pod now. The zero value means nothing.
type writePlan struct {
	wait     time.Duration
	deletion *metav1.DeleteOptions
	// status is what the server's status should become. It is not written if the deletion succeeds.
	status *v1.PodStatus
}

func (w *writeState) plan(now time.Time) writePlan {
	if w.due.After(now) {
		return writePlan{wait: w.due.Sub(now)}
	}
	var plan writePlan
	if w.deleteRequested {
		plan.deletion = immediateDeletion(w.server.UID)
	}
	if w.needsFlush() {
		plan.status = merge(&w.server.Status, w.desired)
		if isMirror(w.server) {
			keepTransitionTimes(&w.server.Status, plan.status)
		}
	}
	return plan
}

// immediateDeletion never deletes another pod of the same name.
func immediateDeletion(uid types.UID) *metav1.DeleteOptions {
	return &metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(uid))}
}

func (w *writeState) needsFlush() bool {
	return w.desired != nil && (w.flushed != w.desired || w.flushedVersion != w.server.ResourceVersion)
}

// observeWatch takes a copy from the watch, and reports whether it may call for a write.
func (w *writeState) observeWatch(pod *v1.Pod) bool {
	if w.aheadOfWatch && isNewer(w.server, pod) {
		return false
	}
	w.server, w.aheadOfWatch = pod, false
	return w.needsFlush()
}

// observeResponse takes a copy from the response to a request that was based on base.
func (w *writeState) observeResponse(base, pod *v1.Pod) {
	if w.server == base || isNewer(pod, w.server) {
		pod.ManagedFields = nil
		w.server, w.aheadOfWatch = pod, true
	}
}

func isNewer(pod, than *v1.Pod) bool {
	order, err := resourceversion.CompareResourceVersion(pod.ResourceVersion, than.ResourceVersion)
	return err == nil && order > 0
}

// setDesired reports whether a write is now scheduled. A write that is waiting is never postponed.
func (w *writeState) setDesired(status *v1.PodStatus, intermediate bool, debounce *debouncer, now time.Time) bool {
	previous := w.desired
	if w.flushed != previous && w.due.IsZero() {
		// The previous write is in flight or has failed, so the server may still lack its changes.
		previous = &w.server.Status
	}
	if w.desired == nil || !sameOwnFields(w.desired, status) {
		w.desired = status
	} else if w.due.IsZero() {
		return false
	}
	due := now
	if intermediate {
		due = now.Add(debounce.delay(w.server, previous, status, now))
	}
	if w.due.IsZero() || due.Before(w.due) {
		w.due = due
	}
	return true
}

// debouncer is shared by all the pods of a Syncer.
type debouncer struct {
	// lastFirstStatus is when the first status of the latest new pod is due.
	lastFirstStatus time.Time
}

// delay is how long an intermediate status may wait to be replaced.
func (d *debouncer) delay(server *v1.Pod, previous, next *v1.PodStatus, now time.Time) time.Duration {
	switch {
	case server.DeletionTimestamp != nil && !anyRunning(next):
		return longDebounce
	case previous == nil && server.Status.StartTime == nil:
		delay := min(max(d.lastFirstStatus.Sub(now)+firstStatusSpacing, shortDebounce), longDebounce)
		d.lastFirstStatus = now.Add(delay)
		return delay
	case previous == nil || !equality.Semantic.DeepEqual(urgentFields(*previous), urgentFields(*next)):
		return shortDebounce
	}
	return longDebounce
}

func anyRunning(status *v1.PodStatus) bool {
	return slices.ContainsFunc(slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses),
		func(c v1.ContainerStatus) bool { return c.State.Running != nil })
}

// urgentFields leaves out the pod's sandbox, its addresses and the observed generation.
func urgentFields(status v1.PodStatus) v1.PodStatus {
	status.PodIP, status.PodIPs, status.ObservedGeneration = "", nil, 0
	status.Conditions = slices.DeleteFunc(slices.Clone(status.Conditions), func(c v1.PodCondition) bool {
		return c.Type == v1.PodReadyToStartContainers || c.Type == provider.RemoteAddressCondition
	})
	for i := range status.Conditions {
		status.Conditions[i].ObservedGeneration = 0
	}
	return status
}
