package pods

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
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
		refused := conditionState{reason: provider.ReasonUnsupportedField}.newCondition(v1.PodReadyToStartContainers, s.pod, since.Time)
		status.Conditions = slices.Concat(others, []v1.PodCondition{refused})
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

// A DaemonSet that tolerates everything gets a pod on a virtual node too. If that pod were
// refused and left not Ready, it would use up maxUnavailable or maxSurge, and freeze the
// DaemonSet's rollouts on the real nodes. So it is skipped: Pending, but Ready.

const (
	reasonSkipped = "Skipped"
	skippedPrefix = "Pod was skipped, as it came by a blanket toleration and cannot run here: "
	unreadSuffix  = " (the node may not read the DaemonSet, so a required node affinity was not considered)"

	daemonSetRetry = 5 * time.Second
)

// daemonSetTarget is whether a DaemonSet's template names this node.
type daemonSetTarget uint8

const (
	targetUnread daemonSetTarget = iota
	targetForbidden
	targetAnyNode
	targetThisNode
)

// trySkip reports whether it has dealt with the refused pod: skipped it, or queued it again.
func (s podSync) trySkip(ctx context.Context, rejection *provider.Rejection) bool {
	node := admission.VirtualNode{Node: s.c.opts.Node(s.pod.Spec.NodeName), Taint: s.c.opts.Taint}
	if !s.c.opts.SkipDaemonPods || podspec.IsStatic(s.pod) || s.previous().Phase == v1.PodRunning || !node.CameByBlanketToleration(s.pod) {
		return false
	}
	var err error
	if s.state.daemonTarget == targetUnread && !isSkipped(s.previous()) {
		s.state.daemonTarget, err = s.readDaemonSetTarget(ctx, node)
	}
	if s.state.daemonTarget == targetThisNode {
		return false
	}
	if s.state.stage == syncing {
		s.state.stage = pendingAdmission
		s.release()
	}
	s.state.refusal = rejection
	if err != nil {
		s.log().Warn("the refused pod waits, as its DaemonSet cannot be read", "error", err)
		s.c.queue.AddAfter(s.pod.UID, daemonSetRetry)
		return true
	}

	status := composeSkipped(s.pod, s.previous(), rejection, time.Now())
	if !isSkipped(s.previous()) {
		message := status.Message
		if s.state.daemonTarget == targetForbidden {
			message += unreadSuffix
		}
		s.log().Info("skipped pod", "reason", rejection.Reason, "message", rejection.Message)
		s.event(true, reasonSkipped, message)
	}
	s.publish(status, false)
	return true
}

func (s podSync) readDaemonSetTarget(ctx context.Context, node admission.VirtualNode) (daemonSetTarget, error) {
	switch set, err := s.c.api.DaemonSetOf(ctx, s.pod); {
	case apierrors.IsForbidden(err):
		return targetForbidden, nil
	case err != nil:
		return targetUnread, err
	case set != nil && node.NamedByTemplate(&set.Spec.Template.Spec):
		return targetThisNode, nil
	}
	return targetAnyNode, nil
}

// composeSkipped gives the pod no address, which keeps it out of EndpointSlices although it is Ready.
func composeSkipped(pod *v1.Pod, previous *v1.PodStatus, rejection *provider.Rejection, now time.Time) *v1.PodStatus {
	status := &v1.PodStatus{
		Phase: v1.PodPending, Reason: reasonSkipped, Message: skippedPrefix + rejection.Message,
		ObservedGeneration: pod.Generation, StartTime: previous.StartTime,
	}
	fill := statusFiller{waiting: reasonSkipped}
	status.InitContainerStatuses = fill.containers(pod.Spec.InitContainers)
	status.ContainerStatuses = fill.containers(pod.Spec.Containers)

	condition := func(kind v1.PodConditionType, found conditionState) v1.PodCondition {
		return found.condition(kind, pod, previous, now)
	}
	status.Conditions = []v1.PodCondition{
		condition(v1.PodReadyToStartContainers, conditionState{reason: rejection.Reason, message: rejection.Message}),
		// Unless this holds, kubectl shows a pod with init containers as initialising.
		condition(v1.PodInitialized, conditionState{met: true, reason: reasonSkipped}),
		condition(v1.PodReady, conditionState{met: true, reason: reasonSkipped, message: status.Message}),
		condition(v1.ContainersReady, conditionState{reason: reasonSkipped}),
		condition(v1.PodScheduled, conditionState{met: true}),
	}
	return status
}

func isSkipped(status *v1.PodStatus) bool {
	return status.Phase == v1.PodPending && status.Reason == reasonSkipped
}

// unskipped returns the status without what a skip put there, for a pod that is admitted after all, or
// refused in the ordinary way.
func unskipped(pod *v1.Pod, previous *v1.PodStatus, now time.Time) *v1.PodStatus {
	if !isSkipped(previous) {
		return previous
	}
	scheduled := slices.DeleteFunc(slices.Clone(previous.Conditions), func(c v1.PodCondition) bool { return c.Type != v1.PodScheduled })
	status := compose(pod, &v1.PodStatus{Phase: v1.PodPending, StartTime: previous.StartTime, Conditions: scheduled}, provider.Status{}, now)
	status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses = nil, nil, nil
	return status
}

// skippedAfterSync returns the refusal for which an earlier agent skipped a pod that it had admitted,
// if the spec is still the same. Another try would make the pod not Ready until the backend refuses again.
func skippedAfterSync(pod *v1.Pod) *provider.Rejection {
	status := &pod.Status
	noted := podsync.Condition(status, v1.PodReadyToStartContainers)
	// An older API server keeps no observed generation.
	changed := status.ObservedGeneration != 0 && status.ObservedGeneration != pod.Generation
	if !isSkipped(status) || status.StartTime == nil || noted == nil || changed {
		return nil
	}
	return &provider.Rejection{Reason: noted.Reason, Message: noted.Message}
}
