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
)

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
	if !s.c.opts.SkipDaemonPods || s.previous().Phase == v1.PodRunning || !node.CameByBlanketToleration(s.pod) {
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
	waiting := func(containers []v1.Container) (list []v1.ContainerStatus) {
		for i := range containers {
			list = append(list, v1.ContainerStatus{
				Name: containers[i].Name, Image: containers[i].Image, Started: new(false),
				State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: reasonSkipped}},
			})
		}
		return list
	}
	status.InitContainerStatuses, status.ContainerStatuses = waiting(pod.Spec.InitContainers), waiting(pod.Spec.Containers)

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
