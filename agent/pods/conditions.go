package pods

import (
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

const reasonCompleted = "PodCompleted"

// conditionState is a condition without its type and times.
type conditionState struct {
	met             bool
	reason, message string
}

// condition keeps the previous one's transition time unless its status changes.
func (f conditionState) condition(kind v1.PodConditionType, pod *v1.Pod, previous *v1.PodStatus, now time.Time) v1.PodCondition {
	c := v1.PodCondition{
		Type:               kind,
		Status:             v1.ConditionFalse,
		Reason:             f.reason,
		Message:            f.message,
		ObservedGeneration: pod.Generation,
		LastTransitionTime: *wholeSeconds(now),
	}
	if f.met {
		c.Status = v1.ConditionTrue
	}
	if before := podsync.Condition(previous, kind); before != nil && before.Status == c.Status && !before.LastTransitionTime.IsZero() {
		c.LastTransitionTime = before.LastTransitionTime
	}
	return c
}

// conditions returns the agent's conditions for a status whose phase and
// containers are up to date, and whose conditions are still the previous ones.
func conditions(pod *v1.Pod, status *v1.PodStatus, sandboxReady bool, now time.Time) []v1.PodCondition {
	condition := func(kind v1.PodConditionType, found conditionState) v1.PodCondition {
		return found.condition(kind, pod, status, now)
	}
	containers := containersReady(pod, status)
	ready := containers
	if ready.met {
		ready = readinessGatesMet(pod)
	}
	return []v1.PodCondition{
		condition(v1.PodReadyToStartContainers, conditionState{met: sandboxReady}),
		condition(v1.PodInitialized, initialized(pod, status)),
		condition(v1.PodReady, ready),
		condition(v1.ContainersReady, containers),
		condition(v1.PodScheduled, conditionState{met: true}),
	}
}

// optionalConditions returns the conditions that most pods never have. Those of a resize
// stay as they were, until the pod ends or describeResize renews them.
func optionalConditions(pod *v1.Pod, previous *v1.PodStatus, report provider.Status, now time.Time) []v1.PodCondition {
	var found []v1.PodCondition
	if disruption := podsync.Condition(previous, v1.DisruptionTarget); disruption != nil && podsync.OwnsCondition(*disruption) {
		found = append(found, *disruption)
	} else if report.Disrupted {
		found = append(found, v1.PodCondition{
			Type:               v1.DisruptionTarget,
			Status:             v1.ConditionTrue,
			Reason:             v1.PodReasonTerminationByKubelet,
			Message:            report.Message,
			ObservedGeneration: pod.Generation,
			LastTransitionTime: *wholeSeconds(now),
		})
	}
	for _, c := range previous.Conditions {
		if podsync.IsResize(c) && !report.Finished() {
			found = append(found, c)
		}
	}
	return found
}

func initialized(pod *v1.Pod, status *v1.PodStatus) conditionState {
	if status.Phase == v1.PodSucceeded {
		return conditionState{met: true, reason: reasonCompleted}
	}
	// A sidecar that restarts later does not take the pod back to initialising.
	hasRun := func(s v1.ContainerStatus) bool { return s.State.Running != nil || s.ContainerID != "" }
	if conditionStatus(status, v1.PodInitialized) == v1.ConditionTrue || slices.ContainsFunc(status.ContainerStatuses, hasRun) {
		return conditionState{met: true}
	}
	var incomplete []string
	for i, init := range status.InitContainerStatuses {
		done := init.State.Terminated != nil && init.State.Terminated.ExitCode == 0
		if podspec.IsSidecar(&pod.Spec.InitContainers[i]) {
			done = init.Started != nil && *init.Started
		}
		if !done {
			incomplete = append(incomplete, init.Name)
		}
	}
	if len(incomplete) > 0 {
		return conditionState{reason: "ContainersNotInitialized", message: fmt.Sprintf("containers with incomplete status: %s", incomplete)}
	}
	return conditionState{met: true}
}

func containersReady(pod *v1.Pod, status *v1.PodStatus) conditionState {
	if status.Phase == v1.PodSucceeded {
		return conditionState{reason: reasonCompleted}
	}
	if status.Phase == v1.PodFailed {
		return conditionState{reason: "PodFailed"}
	}
	var unready []string
	for i, init := range status.InitContainerStatuses {
		if podspec.IsSidecar(&pod.Spec.InitContainers[i]) && !init.Ready {
			unready = append(unready, init.Name)
		}
	}
	for _, container := range status.ContainerStatuses {
		if !container.Ready {
			unready = append(unready, container.Name)
		}
	}
	if len(unready) > 0 {
		return conditionState{reason: "ContainersNotReady", message: fmt.Sprintf("containers with unready status: %s", unready)}
	}
	return conditionState{met: true}
}

// readinessGatesMet reads the server's conditions, since others write the gates.
func readinessGatesMet(pod *v1.Pod) conditionState {
	var closed []string
	for _, gate := range pod.Spec.ReadinessGates {
		switch c := podsync.Condition(&pod.Status, gate.ConditionType); {
		case c == nil:
			closed = append(closed, fmt.Sprintf("corresponding condition of pod readiness gate %q does not exist.", gate.ConditionType))
		case c.Status != v1.ConditionTrue:
			closed = append(closed, fmt.Sprintf("the status of pod readiness gate %q is not \"True\", but %s", gate.ConditionType, c.Status))
		}
	}
	if len(closed) > 0 {
		return conditionState{reason: "ReadinessGatesNotReady", message: strings.Join(closed, ", ")}
	}
	return conditionState{met: true}
}

// conditionStatus is empty for a condition that is absent.
func conditionStatus(status *v1.PodStatus, kind v1.PodConditionType) v1.ConditionStatus {
	if c := podsync.Condition(status, kind); c != nil {
		return c.Status
	}
	return ""
}

// remoteAddress returns the condition that shows a pod's unrouted addresses, if it has
// any. As with published ones, the last stay until the provider reports others.
func remoteAddress(pod *v1.Pod, previous *v1.PodStatus, report provider.Status, now time.Time) []v1.PodCondition {
	before, addresses := podsync.Condition(previous, provider.RemoteAddressCondition), strings.Join(report.UnroutedIPs, ",")
	switch {
	case len(report.PodIPs) > 0, before == nil && addresses == "":
		return nil
	case before != nil && (addresses == "" || addresses == before.Message):
		return []v1.PodCondition{*before}
	}
	return []v1.PodCondition{{
		Type:               provider.RemoteAddressCondition,
		Status:             v1.ConditionTrue,
		Reason:             "PodsNotRouted",
		Message:            addresses,
		ObservedGeneration: pod.Generation,
		LastTransitionTime: *wholeSeconds(now),
	}}
}
