package upstream

import (
	"cmp"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// The kubelet's reasons for a container that waits.
const (
	reasonCreating    = "ContainerCreating"
	reasonConfigError = "CreateContainerConfigError"
)

// allowedClockSkew is how far the provider's clock may be behind the API server's.
const allowedClockSkew = 2 * time.Second

func containerLists(status *v1.PodStatus) [][]v1.ContainerStatus {
	return [][]v1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses}
}

func anyContainer(status *v1.PodStatus, matches func(v1.ContainerStatus) bool) bool {
	return slices.ContainsFunc(slices.Concat(containerLists(status)...), matches)
}

// hasRun reports whether the status shows that something of the pod was started.
func hasRun(status *v1.PodStatus) bool {
	return status.Phase == v1.PodRunning || provider.IsTerminal(status.Phase) ||
		anyContainer(status, func(c v1.ContainerStatus) bool {
			return c.State.Running != nil || c.State.Terminated != nil || c.LastTerminationState.Terminated != nil
		})
}

// isPastInit reports whether the pod has gone on to its regular containers.
func isPastInit(status *v1.PodStatus) bool {
	return status.Phase == v1.PodRunning || status.Phase == v1.PodSucceeded || hasRun(&v1.PodStatus{ContainerStatuses: status.ContainerStatuses})
}

// predates reports whether the status must be that of an earlier pod of the name.
func predates(status *v1.PodStatus, pod *v1.Pod) bool {
	tooEarly := func(t metav1.Time) bool {
		return !t.IsZero() && t.Add(allowedClockSkew).Before(pod.CreationTimestamp.Time)
	}
	return status.StartTime != nil && tooEarly(*status.StartTime) || anyContainer(status, func(c v1.ContainerStatus) bool {
		return c.State.Running != nil && tooEarly(c.State.Running.StartedAt) || c.State.Terminated != nil && tooEarly(c.State.Terminated.StartedAt)
	})
}

// statusFromAPIServer stands in for the provider's status until it gives one. It leaves
// out what the agent wrote, which a provider would hand back as its own.
func statusFromAPIServer(pod *v1.Pod) *v1.PodStatus {
	if !hasRun(&pod.Status) {
		return &v1.PodStatus{Phase: v1.PodPending}
	}
	status := pod.Status.DeepCopy()
	status.Conditions = nil
	// Others can fail a pod on the API server while it still runs.
	if provider.IsTerminal(status.Phase) && anyContainer(status, func(c v1.ContainerStatus) bool { return c.State.Terminated == nil }) {
		status.Phase = v1.PodRunning
	}
	return status
}

// podWithStatus returns a copy of the pod as upstream's API server would have it.
func (s podState) podWithStatus() *v1.Pod {
	pod := s.pod.DeepCopy()
	pod.Status = *s.status.DeepCopy()
	pod.Status.QOSClass = s.pod.Status.QOSClass
	return pod
}

// normalize returns a copy of a provider's status that does not contradict itself.
func normalize(status, previous *v1.PodStatus, stopping bool) *v1.PodStatus {
	status = status.DeepCopy()
	for _, list := range containerLists(status) {
		for i := range list {
			if exit := list[i].State.Terminated; exit != nil {
				list[i].State = v1.ContainerState{Terminated: exit}
			}
		}
	}
	switch {
	case provider.IsTerminal(status.Phase):
	case stopping && len(status.ContainerStatuses) > 0 && !anyContainer(status, func(c v1.ContainerStatus) bool { return c.State.Terminated == nil }):
		// Upstream takes this for the end of a deleted pod, whatever the phase.
		status.Phase = v1.PodSucceeded
		if slices.ContainsFunc(status.ContainerStatuses, func(c v1.ContainerStatus) bool { return c.State.Terminated.ExitCode != 0 }) {
			status.Phase = v1.PodFailed
		}
	case status.Phase != v1.PodRunning && status.Phase != v1.PodPending:
		status.Phase = previous.Phase
	}
	switch status.Phase {
	case v1.PodSucceeded:
		endRunning(status, &v1.ContainerStateTerminated{Reason: "Completed"})
	case v1.PodFailed:
		endRunning(status, provider.UnknownExit())
	}
	return status
}

// failed returns a copy of the status in which the pod has failed.
func failed(status *v1.PodStatus, reason, message string, exit *v1.ContainerStateTerminated) *v1.PodStatus {
	status = status.DeepCopy()
	status.Phase = v1.PodFailed
	status.Reason = reason
	status.Message = message
	endRunning(status, exit)
	return status
}

func endRunning(status *v1.PodStatus, exit *v1.ContainerStateTerminated) {
	for _, list := range containerLists(status) {
		for i := range list {
			if running := list[i].State.Running; running != nil {
				ended := *exit
				ended.StartedAt = running.StartedAt
				ended.FinishedAt = metav1.Now()
				ended.ContainerID = list[i].ContainerID
				list[i].State = v1.ContainerState{Terminated: &ended}
			}
		}
	}
}

// report turns the provider's status into the one that the agent takes.
func (s podState) report() provider.Status {
	status := s.status
	report := provider.Status{
		Phase:        status.Phase,
		Reason:       status.Reason,
		Message:      status.Message,
		SandboxReady: !s.finished() && hasRun(status),
		OffHost:      true,
		Settling:     s.stage < stageCreated && s.waiting == nil && !hasRun(status),
	}
	if s.waiting != nil && s.waiting.Reason == reasonProviderFailed && !hasRun(status) {
		report.Reason = s.waiting.Reason
		report.Message = s.waiting.Message
	}
	if status.PodIP != "" {
		report.PodIPs = []string{status.PodIP}
	}
	// As on the API server, podIP wins where the two disagree.
	if len(status.PodIPs) > 0 && (status.PodIP == "" || status.PodIPs[0].IP == status.PodIP) {
		report.PodIPs = nil
		for _, ip := range status.PodIPs {
			report.PodIPs = append(report.PodIPs, ip.IP)
		}
	}
	if s.pod == nil {
		return report
	}
	for i := range s.pod.Spec.InitContainers {
		init := &s.pod.Spec.InitContainers[i]
		report.InitContainers = s.appendContainer(report.InitContainers, init, status.InitContainerStatuses, podspec.IsSidecar(init))
	}
	for i := range s.pod.Spec.Containers {
		report.Containers = s.appendContainer(report.Containers, &s.pod.Spec.Containers[i], status.ContainerStatuses, true)
	}
	for _, ephemeral := range s.pod.Spec.EphemeralContainers {
		if found := findContainer(status.EphemeralContainerStatuses, ephemeral.Name); found != nil {
			report.EphemeralContainers = append(report.EphemeralContainers, *found.DeepCopy())
		}
	}
	return report
}

// appendContainer adds the container's status, unless there is nothing to say of it.
//
// Upstream takes a pod's conditions from the provider, but the agent works them out from its
// containers. So the provider's Ready condition, if any, decides whether a container is ready,
// and the phase stands in for a missing state. serves is false for an init container that
// is not a sidecar.
func (s podState) appendContainer(list []v1.ContainerStatus, spec *v1.Container, reported []v1.ContainerStatus, serves bool) []v1.ContainerStatus {
	c := v1.ContainerStatus{Name: spec.Name}
	if found := findContainer(reported, spec.Name); found != nil {
		c = *found.DeepCopy()
	}
	c.Image = cmp.Or(c.Image, spec.Image)
	if c.State == (v1.ContainerState{}) {
		switch phase := s.status.Phase; {
		case !serves && isPastInit(s.status):
			// Left waiting, it would show a running pod as initializing, and as killed at its end.
			c.State.Terminated = &v1.ContainerStateTerminated{Reason: "NotReported", Message: "The provider says nothing of this container, and may not have run it"}
		case phase == v1.PodFailed:
			return list
		case phase == v1.PodSucceeded:
			c.State.Terminated = &v1.ContainerStateTerminated{Reason: "Completed"}
		case phase == v1.PodRunning:
			startedAt := cmp.Or(s.status.StartTime, s.pod.Status.StartTime, &s.pod.CreationTimestamp)
			c.State.Running = &v1.ContainerStateRunning{StartedAt: *startedAt}
		default:
			c.State.Waiting = cmp.Or(s.waiting.DeepCopy(), &v1.ContainerStateWaiting{Reason: reasonCreating})
		}
	}
	running := c.State.Running != nil
	if serves {
		for _, condition := range s.status.Conditions {
			if condition.Type == v1.PodReady {
				c.Ready = condition.Status == v1.ConditionTrue
			}
		}
		c.Ready = c.Ready && running
	}
	if c.Started == nil || !running {
		c.Started = &running
	}
	return append(list, c)
}

// findContainer returns the last status of the name, as some providers append theirs to
// those that the pod came with.
func findContainer(list []v1.ContainerStatus, name string) *v1.ContainerStatus {
	for i := range slices.Backward(list) {
		if list[i].Name == name {
			return &list[i]
		}
	}
	return nil
}
