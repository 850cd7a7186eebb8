package local

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

// podRow returns the cells that the API server gives `kubectl get pods -A -o wide`.
func podRow(pod *v1.Pod, now time.Time) []string {
	sum := summarize(pod)
	restarts := strconv.Itoa(sum.restarts)
	if sum.restarts > 0 && !sum.lastRestart.IsZero() {
		restarts += " (" + age(sum.lastRestart, now) + " ago)"
	}
	ip := pod.Status.PodIP
	if len(pod.Status.PodIPs) > 0 {
		ip = pod.Status.PodIPs[0].IP
	}
	return []string{
		pod.Namespace, pod.Name, fmt.Sprintf("%d/%d", sum.ready, sum.total), sum.status, restarts, age(pod.CreationTimestamp.Time, now),
		cmp.Or(ip, none), cmp.Or(pod.Spec.NodeName, none), cmp.Or(pod.Status.NominatedNodeName, none), readinessGates(pod),
	}
}

func age(since, now time.Time) string {
	if since.IsZero() {
		return "<unknown>"
	}
	return duration.HumanDuration(now.Sub(since))
}

type podSummary struct {
	status                 string
	ready, total, restarts int
	lastRestart            time.Time
}

func summarize(pod *v1.Pod) podSummary {
	sum := podSummary{status: cmp.Or(pod.Status.Reason, string(pod.Status.Phase)), total: len(pod.Spec.Containers)}
	sidecars := map[string]bool{}
	for _, c := range pod.Spec.InitContainers {
		if ptr.Deref(c.RestartPolicy, "") == v1.ContainerRestartPolicyAlways {
			sidecars[c.Name] = true
			sum.total++
		}
	}

	// The init containers count up to the first that the pod waits for.
	var counted []v1.ContainerStatus
	initializing := false
	for i, c := range pod.Status.InitContainerStatuses {
		counted = append(counted, c)
		if c.State.Terminated != nil && c.State.Terminated.ExitCode == 0 {
			continue
		}
		if initializing = !sidecars[c.Name] || !ptr.Deref(c.Started, false); initializing {
			sum.status = "Init:" + cmp.Or(stateReason(c.State, "PodInitializing"), fmt.Sprintf("%d/%d", i, len(pod.Spec.InitContainers)))
			break
		}
		if c.Ready {
			sum.ready++
		}
	}
	if !initializing || hasCondition(pod, v1.PodInitialized) {
		counted = slices.DeleteFunc(counted, func(c v1.ContainerStatus) bool { return !sidecars[c.Name] })
		counted = append(counted, pod.Status.ContainerStatuses...)
		sum.addContainers(pod)
	}
	for _, c := range counted {
		sum.restarts += int(c.RestartCount)
		if last := c.LastTerminationState.Terminated; last != nil && last.FinishedAt.After(sum.lastRestart) {
			sum.lastRestart = last.FinishedAt.Time
		}
	}

	switch {
	case pod.DeletionTimestamp == nil:
	case pod.Status.Reason == "NodeLost":
		sum.status = "Unknown"
	case !provider.IsTerminal(pod.Status.Phase):
		sum.status = "Terminating"
	}
	return sum
}

// addContainers counts the ready ones, and takes the status from the first that has a reason not to run.
func (sum *podSummary) addContainers(pod *v1.Pod) {
	var first, firstFailure string
	running := false
	for _, c := range pod.Status.ContainerStatuses {
		reason := stateReason(c.State, "")
		first = cmp.Or(first, reason)
		if c.State.Terminated != nil && c.State.Terminated.ExitCode != 0 {
			firstFailure = cmp.Or(firstFailure, reason)
		}
		if c.Ready && c.State.Running != nil {
			running = true
			sum.ready++
		}
	}
	sum.status = cmp.Or(first, sum.status)

	// One container's completion does not speak for the others.
	switch {
	case sum.status != "Completed":
	case running && hasCondition(pod, v1.PodReady):
		sum.status = "Running"
	case firstFailure != "":
		sum.status = firstFailure
	case running:
		sum.status = "NotReady"
	}
}

// stateReason is empty for a container that runs, or waits for the ignored reason.
func stateReason(state v1.ContainerState, ignored string) string {
	ended := state.Terminated
	switch {
	case state.Waiting != nil && state.Waiting.Reason != ignored:
		return state.Waiting.Reason
	case ended == nil:
		return ""
	case ended.Reason != "":
		return ended.Reason
	case ended.Signal != 0:
		return fmt.Sprint("Signal:", ended.Signal)
	}
	return fmt.Sprint("ExitCode:", ended.ExitCode)
}

func hasCondition(pod *v1.Pod, kind v1.PodConditionType) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == kind && c.Status == v1.ConditionTrue })
}

func readinessGates(pod *v1.Pod) string {
	gates := pod.Spec.ReadinessGates
	if len(gates) == 0 {
		return none
	}
	passed := 0
	for _, gate := range gates {
		if hasCondition(pod, gate.ConditionType) {
			passed++
		}
	}
	return fmt.Sprintf("%d/%d", passed, len(gates))
}
