package pods

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	rejectedPrefix = "Pod was rejected: "
	// failureDelay is how long a pod for which admission.FailsLater stays Pending.
	failureDelay = 5 * time.Minute
)

// refuse acts on a rejection by admission or by the provider's Sync.
func (w work) refuse(ctx context.Context, rejection *provider.Rejection) {
	if w.trySkip(ctx, rejection) {
		return
	}
	verdict := &provider.Rejection{Reason: rejection.Reason, Message: rejectedPrefix + rejection.Message}
	// The figures in a message drift, so only a new reason is news.
	if w.previous().Reason != rejection.Reason {
		w.log().Info("Refused pod", "reason", rejection.Reason, "message", rejection.Message)
		w.event(true, rejection.Reason, rejection.Message)
	}

	status := *unskipped(w.pod, w.previous(), time.Now())
	status.Reason, status.Message, status.ObservedGeneration = verdict.Reason, verdict.Message, w.pod.Generation
	running := status.Phase == v1.PodRunning
	switch {
	case admission.StaysPending(w.pod), admission.FailsLater(w.pod, rejection) && !running && w.delayFailure(&status):
		if w.stage == active && !running {
			w.stage = unadmitted
			w.release()
			status.StartTime = w.pod.Status.StartTime
		}
		w.refusal = rejection
		w.publish(&status, false)
	case w.stage == active || w.held:
		w.verdict = verdict
		w.beginStop()
	default:
		w.finish()
		status.Phase, status.StartTime = v1.PodFailed, wholeSeconds(time.Now())
		w.publish(&status, false)
	}
}

// delayFailure reports whether the pod has time left, and if so asks for a look at its end.
//
// The time runs on the monotonic clock. For the next agent, its start is noted in the
// status by this host's clock: the API server's, as in the pod's creation time, may disagree.
func (w work) delayFailure(status *v1.PodStatus) bool {
	if w.failAt.IsZero() || refusalIn(status) == nil {
		now := w.c.wallClock()
		since := wholeSeconds(now)
		if w.failAt.IsZero() {
			var spent time.Duration
			if noted := refusalIn(status); noted != nil && noted.LastTransitionTime.Before(since) {
				since = &noted.LastTransitionTime
				spent = now.Sub(since.Time)
			}
			w.failAt = time.Now().Add(failureDelay - spent)
		}
		others := slices.DeleteFunc(slices.Clone(status.Conditions), func(c v1.PodCondition) bool { return c.Type == v1.PodReadyToStartContainers })
		status.Conditions = slices.Concat(others, []v1.PodCondition{{
			Type: v1.PodReadyToStartContainers, Status: v1.ConditionFalse, Reason: provider.ReasonUnsupportedField,
			ObservedGeneration: w.pod.Generation, LastTransitionTime: *since,
		}})
	}
	left := time.Until(w.failAt)
	if left > 0 {
		w.c.queue.AddAfter(w.pod.UID, left)
	}
	return left > 0
}

// refusalIn returns the condition that delayFailure wrote, or nil.
func refusalIn(status *v1.PodStatus) *v1.PodCondition {
	if c := podsync.Condition(status, v1.PodReadyToStartContainers); c != nil && c.Reason == provider.ReasonUnsupportedField {
		return c
	}
	return nil
}

// awaitsFailure reports whether an earlier agent refused the pod, which has had no share of the node since.
func awaitsFailure(pod *v1.Pod) bool {
	return pod.Status.Phase == v1.PodPending && !isSkipped(&pod.Status) && refusalIn(&pod.Status) != nil
}
