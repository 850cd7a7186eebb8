package pods

import (
	"cmp"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

const reasonProviderError = "ProviderError"

// withAdmission adds the start time and the host's addresses, which a pod has from its admission on.
func withAdmission(previous *v1.PodStatus, node *v1.Node, now time.Time) *v1.PodStatus {
	status := *previous
	if status.StartTime == nil {
		status.StartTime = wholeSeconds(now)
	}
	if ips := kube.HostIPs(node); len(ips) > 0 {
		status.HostIP, status.HostIPs = ips[0], nil
		for _, ip := range ips {
			status.HostIPs = append(status.HostIPs, v1.HostIP{IP: ip})
		}
	}
	return &status
}

// compose works out a pod's status from the previous one and a provider's report.
// It modifies none of its arguments.
func compose(pod *v1.Pod, previous *v1.PodStatus, report provider.Status, now time.Time) *v1.PodStatus {
	status := *previous
	status.ObservedGeneration = pod.Generation
	switch {
	case provider.IsTerminal(pod.Status.Phase):
		status.Phase, status.Reason, status.Message = pod.Status.Phase, pod.Status.Reason, pod.Status.Message
	case !provider.IsTerminal(previous.Phase):
		status.Phase = cmp.Or(podsync.LaterPhase(previous.Phase, report.Phase), v1.PodPending)
		status.Reason, status.Message = report.Reason, report.Message
	}

	// A pod that has lost its addresses still shows the last ones.
	switch {
	case len(report.PodIPs) > 0:
		status.PodIPs = nil
		for _, ip := range report.PodIPs {
			status.PodIPs = append(status.PodIPs, v1.PodIP{IP: ip})
		}
	case len(report.UnroutedIPs) > 0:
		status.PodIP, status.PodIPs = "", nil
	case pod.Spec.HostNetwork && !report.OffHost && len(status.HostIPs) > 0:
		status.PodIPs = nil
		for _, ip := range status.HostIPs {
			status.PodIPs = append(status.PodIPs, v1.PodIP(ip))
		}
	}
	if len(status.PodIPs) > 0 {
		status.PodIP = status.PodIPs[0].IP
	}

	fill := containerStatuses{waiting: "ContainerCreating", finished: report.Finished(), final: provider.IsTerminal(previous.Phase)}
	fill.reported = byName(report.InitContainers, report.Containers, report.EphemeralContainers)
	fill.previous = byName(previous.InitContainerStatuses, previous.ContainerStatuses, previous.EphemeralContainerStatuses)
	if len(pod.Spec.InitContainers) > 0 {
		fill.waiting = "PodInitializing"
	}
	status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses = nil, nil, nil
	for i := range pod.Spec.InitContainers {
		spec := &pod.Spec.InitContainers[i]
		status.InitContainerStatuses = append(status.InitContainerStatuses, fill.container(spec.Name, spec.Image))
	}
	for i := range pod.Spec.Containers {
		spec := &pod.Spec.Containers[i]
		status.ContainerStatuses = append(status.ContainerStatuses, fill.container(spec.Name, spec.Image))
	}
	for i := range pod.Spec.EphemeralContainers {
		spec := &pod.Spec.EphemeralContainers[i]
		status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses, fill.container(spec.Name, spec.Image))
	}

	status.Conditions = append(conditions(pod, &status, report.SandboxReady && !report.Finished(), now), optionalConditions(pod, previous, report, now)...)
	status.Conditions = append(status.Conditions, remoteAddress(pod, previous, report, now)...)
	return &status
}

// composeWaiting keeps the previous status, and says why the containers that have
// yet to run are waiting.
func composeWaiting(pod *v1.Pod, previous *v1.PodStatus, reason, message string, now time.Time) *v1.PodStatus {
	sandboxReady := conditionStatus(previous, v1.PodReadyToStartContainers) == v1.ConditionTrue
	status := compose(pod, previous, provider.Status{SandboxReady: sandboxReady}, now)
	for _, list := range [][]v1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses} {
		for i := range list {
			if list[i].State.Waiting != nil && list[i].LastTerminationState.Terminated == nil {
				list[i].State.Waiting = &v1.ContainerStateWaiting{Reason: reason, Message: message}
			}
		}
	}
	return status
}

// containerStatuses gives every container of the spec a status.
type containerStatuses struct {
	// waiting is the reason shown by a container that nobody has reported yet.
	waiting string
	// finished says that nothing runs any more, and final that the previous status said so too.
	finished, final    bool
	reported, previous map[string]*v1.ContainerStatus
}

func (f containerStatuses) container(name, image string) v1.ContainerStatus {
	before, now := f.previous[name], f.reported[name]
	if before != nil && f.final && before.State.Terminated != nil {
		return *before
	}
	if now != nil {
		status := *now.DeepCopy()
		status.Image = cmp.Or(status.Image, image)
		truncateTimes(&status.State)
		truncateTimes(&status.LastTerminationState)
		if before != nil {
			status.RestartCount = max(status.RestartCount, before.RestartCount)
		}
		return status
	}

	status := v1.ContainerStatus{Name: name, Image: image, Started: new(false)}
	if before != nil {
		status = *before
	}
	switch {
	case f.finished && status.State.Terminated == nil:
		status.State = v1.ContainerState{Terminated: provider.UnknownExit()}
		status.Ready, status.Started = false, new(false)
	case before == nil, status.State.Waiting != nil && status.State.Waiting.Reason == reasonProviderError:
		status.State = v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: f.waiting}}
	}
	return status
}

// byName takes several lists, since a name is unique among all of a pod's containers.
func byName(lists ...[]v1.ContainerStatus) map[string]*v1.ContainerStatus {
	found := map[string]*v1.ContainerStatus{}
	for _, list := range lists {
		for i := range list {
			found[list[i].Name] = &list[i]
		}
	}
	return found
}

func truncateTimes(state *v1.ContainerState) {
	if running := state.Running; running != nil {
		running.StartedAt = *wholeSeconds(running.StartedAt.Time)
	}
	if exit := state.Terminated; exit != nil {
		exit.StartedAt, exit.FinishedAt = *wholeSeconds(exit.StartedAt.Time), *wholeSeconds(exit.FinishedAt.Time)
	}
}

// wholeSeconds is a time as the API server keeps it, so that the two compare equal.
func wholeSeconds(t time.Time) *metav1.Time { return &metav1.Time{Time: t.Truncate(time.Second)} }
