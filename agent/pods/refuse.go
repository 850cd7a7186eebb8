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
func (s podSync) refuse(ctx context.Context, rejection *provider.Rejection) {
	if s.trySkip(ctx, rejection) {
		return
	}
	failure := &provider.Rejection{Reason: rejection.Reason, Message: rejectedPrefix + rejection.Message}
	// The figures in a message drift, so only a new reason is reported.
	if s.previous().Reason != rejection.Reason {
		s.log().Info("refused pod", "reason", rejection.Reason, "message", rejection.Message)
		s.event(true, rejection.Reason, rejection.Message)
	}

	status := *unskipped(s.pod, s.previous(), time.Now())
	status.Reason, status.Message, status.ObservedGeneration = failure.Reason, failure.Message, s.pod.Generation
	running := status.Phase == v1.PodRunning
	switch {
	case admission.StaysPending(s.pod), admission.FailsLater(s.pod, rejection) && !running && s.delayFailure(&status):
		if s.state.stage == syncing && !running {
			s.state.stage = pendingAdmission
			s.release()
			status.StartTime = s.pod.Status.StartTime
		}
		s.state.refusal = rejection
		s.publish(&status, false)
	case s.state.stage == syncing || s.state.inProvider:
		s.state.failure = failure
		s.beginTermination()
	default:
		s.finish()
		status.Phase, status.StartTime = v1.PodFailed, wholeSeconds(time.Now())
		s.publish(&status, false)
	}
}

// delayFailure reports whether the pod has time left, and if so queues it for when that is up.
//
// The time runs on the monotonic clock. For the next agent, its start is noted in the
// status by this host's clock: the API server's, as in the pod's creation time, may disagree.
func (s podSync) delayFailure(status *v1.PodStatus) bool {
	if s.state.failAt.IsZero() || refusalCondition(status) == nil {
		now := s.c.wallClock()
		since := wholeSeconds(now)
		if s.state.failAt.IsZero() {
			var spent time.Duration
			if noted := refusalCondition(status); noted != nil && noted.LastTransitionTime.Before(since) {
				since = &noted.LastTransitionTime
				spent = now.Sub(since.Time)
			}
			s.state.failAt = time.Now().Add(failureDelay - spent)
		}
		others := slices.DeleteFunc(slices.Clone(status.Conditions), func(c v1.PodCondition) bool { return c.Type == v1.PodReadyToStartContainers })
		status.Conditions = slices.Concat(others, []v1.PodCondition{{
			Type: v1.PodReadyToStartContainers, Status: v1.ConditionFalse, Reason: provider.ReasonUnsupportedField,
			ObservedGeneration: s.pod.Generation, LastTransitionTime: *since,
		}})
	}
	left := time.Until(s.state.failAt)
	if left > 0 {
		s.c.queue.AddAfter(s.pod.UID, left)
	}
	return left > 0
}

// refusalCondition returns the condition that delayFailure wrote, or nil.
func refusalCondition(status *v1.PodStatus) *v1.PodCondition {
	if c := podsync.Condition(status, v1.PodReadyToStartContainers); c != nil && c.Reason == provider.ReasonUnsupportedField {
		return c
	}
	return nil
}

// isRefused reports whether an earlier agent refused the pod and delayed its failure. Such a pod holds no resources.
func isRefused(pod *v1.Pod) bool {
	return pod.Status.Phase == v1.PodPending && !isSkipped(&pod.Status) && refusalCondition(&pod.Status) != nil
}
