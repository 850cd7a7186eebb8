package pods

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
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

	fill := statusFiller{waiting: "ContainerCreating", finished: report.Finished(), final: provider.IsTerminal(previous.Phase)}
	fill.reported = byName(report.InitContainers, report.Containers, report.EphemeralContainers)
	fill.previous = byName(previous.InitContainerStatuses, previous.ContainerStatuses, previous.EphemeralContainerStatuses)
	if len(pod.Spec.InitContainers) > 0 {
		fill.waiting = "PodInitializing"
	}
	status.InitContainerStatuses = fill.containers(pod.Spec.InitContainers)
	status.ContainerStatuses = fill.containers(pod.Spec.Containers)
	status.EphemeralContainerStatuses = nil
	for i := range pod.Spec.EphemeralContainers {
		spec := &pod.Spec.EphemeralContainers[i]
		status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses, fill.container(spec.Name, spec.Image))
	}

	status.Conditions = append(conditions(pod, &status, report.SandboxReady && !report.Finished(), now), optionalConditions(pod, previous, report, now)...)
	if len(status.PodIPs) == 0 {
		status.Conditions = append(status.Conditions, remoteAddress(pod, previous, report.UnroutedIPs, now)...)
	}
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

// statusFiller gives every container of the spec a status.
type statusFiller struct {
	// waiting is the reason shown by a container that nobody has reported yet.
	waiting string
	// finished says that nothing runs any more, and final that the previous status said so too.
	finished, final    bool
	reported, previous map[string]*v1.ContainerStatus
}

func (f statusFiller) containers(specs []v1.Container) (list []v1.ContainerStatus) {
	for i := range specs {
		list = append(list, f.container(specs[i].Name, specs[i].Image))
	}
	return list
}

func (f statusFiller) container(name, image string) v1.ContainerStatus {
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

const reasonCompleted = "PodCompleted"

// conditionState is a condition without its type and times.
type conditionState struct {
	met             bool
	reason, message string
}

// newCondition returns the condition with now as its transition time.
func (f conditionState) newCondition(kind v1.PodConditionType, pod *v1.Pod, now time.Time) v1.PodCondition {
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
	return c
}

// condition keeps the previous one's transition time unless its status changes.
func (f conditionState) condition(kind v1.PodConditionType, pod *v1.Pod, previous *v1.PodStatus, now time.Time) v1.PodCondition {
	c := f.newCondition(kind, pod, now)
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
		disrupted := conditionState{met: true, reason: v1.PodReasonTerminationByKubelet, message: report.Message}
		found = append(found, disrupted.newCondition(v1.DisruptionTarget, pod, now))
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
			done = ptr.Deref(init.Started, false)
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
func remoteAddress(pod *v1.Pod, previous *v1.PodStatus, ips []string, now time.Time) []v1.PodCondition {
	before, addresses := podsync.Condition(previous, provider.RemoteAddressCondition), strings.Join(ips, ",")
	switch {
	case before == nil && addresses == "":
		return nil
	case before != nil && (addresses == "" || addresses == before.Message):
		return []v1.PodCondition{*before}
	}
	unrouted := conditionState{met: true, reason: "PodsNotRouted", message: addresses}
	return []v1.PodCondition{unrouted.newCondition(provider.RemoteAddressCondition, pod, now)}
}

// withholdIPs returns the status with its addresses as unrouted ones.
func withholdIPs(pod *v1.Pod, previous, status *v1.PodStatus, now time.Time) *v1.PodStatus {
	if len(status.PodIPs) == 0 {
		return status
	}
	var ips []string
	for _, ip := range status.PodIPs {
		ips = append(ips, ip.IP)
	}
	withheld := *status
	withheld.PodIP, withheld.PodIPs = "", nil
	others := slices.DeleteFunc(slices.Clone(status.Conditions), func(c v1.PodCondition) bool { return c.Type == provider.RemoteAddressCondition })
	withheld.Conditions = slices.Concat(others, remoteAddress(pod, previous, ips, now))
	return &withheld
}
