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

// intent is what a DaemonSet's template says about this node.
type intent uint8

const (
	intentUnread intent = iota
	intentForbidden
	intentAnyNode
	intentThisNode
)

// trySkip reports whether it has dealt with the refused pod: skipped it, or left it for another look.
func (w work) trySkip(ctx context.Context, rejection *provider.Rejection) bool {
	node := admission.VirtualNode{Node: w.c.opts.Node(w.pod.Spec.NodeName), Taint: w.c.opts.Taint}
	if !w.c.opts.SkipDaemonPods || w.previous().Phase == v1.PodRunning || !node.CameByBlanketToleration(w.pod) {
		return false
	}
	var err error
	if w.intent == intentUnread && !isSkipped(w.previous()) {
		w.intent, err = w.readIntent(ctx, node)
	}
	if w.intent == intentThisNode {
		return false
	}
	if w.stage == active {
		w.stage = unadmitted
		w.release()
	}
	w.refusal = rejection
	if err != nil {
		w.log().Warn("The refused pod waits, as its DaemonSet cannot be read", "err", err)
		w.c.queue.AddAfter(w.pod.UID, daemonSetRetry)
		return true
	}

	status := composeSkipped(w.pod, w.previous(), rejection, time.Now())
	if !isSkipped(w.previous()) {
		message := status.Message
		if w.intent == intentForbidden {
			message += unreadSuffix
		}
		w.log().Info("Skipped pod", "reason", rejection.Reason, "message", rejection.Message)
		w.event(true, reasonSkipped, message)
	}
	w.publish(status, false)
	return true
}

func (w work) readIntent(ctx context.Context, node admission.VirtualNode) (intent, error) {
	switch set, err := w.c.api.DaemonSetOf(ctx, w.pod); {
	case apierrors.IsForbidden(err):
		return intentForbidden, nil
	case err != nil:
		return intentUnread, err
	case set != nil && node.NamedByTemplate(&set.Spec.Template.Spec):
		return intentThisNode, nil
	}
	return intentAnyNode, nil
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

	condition := func(kind v1.PodConditionType, found finding) v1.PodCondition {
		return found.condition(kind, pod, previous, now)
	}
	status.Conditions = []v1.PodCondition{
		condition(v1.PodReadyToStartContainers, finding{reason: rejection.Reason, message: rejection.Message}),
		// Unless this holds, kubectl shows a pod with init containers as initialising.
		condition(v1.PodInitialized, finding{holds: true, reason: reasonSkipped}),
		condition(v1.PodReady, finding{holds: true, reason: reasonSkipped, message: status.Message}),
		condition(v1.ContainersReady, finding{reason: reasonSkipped}),
		condition(v1.PodScheduled, finding{holds: true}),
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
