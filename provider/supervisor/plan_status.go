package supervisor

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func (p *planner) podStatus() provider.Status {
	status := provider.Status{
		Phase:        p.phase(),
		SandboxReady: p.sandboxReady(),
		PodIPs:       slices.Clone(p.Sandbox.IPs),
		Settling:     p.settling(),
		ResizeError:  p.resizeError(),
	}
	if p.Finished && p.Verdict != nil {
		status.Phase, status.Reason, status.Message = v1.PodFailed, p.Verdict.Reason, p.Verdict.Message
		status.Disrupted = p.Verdict.disrupted()
	}
	for _, m := range p.members {
		list := &status.InitContainers
		switch m.role {
		case roleMain:
			list = &status.Containers
		case roleEphemeral:
			list = &status.EphemeralContainers
		}
		*list = append(*list, p.containerStatus(m))
	}
	return status
}

func (p *planner) phase() v1.PodPhase {
	allRan, allSucceeded := true, true
	for _, c := range p.Pod.Spec.Containers {
		current := p.current(c.Name)
		allRan = allRan && current != nil && (current.PostStartDone || current.ended() || current.Attempt > 0)
		allSucceeded = allSucceeded && current.succeeded()
	}
	switch {
	case p.Finished && allSucceeded:
		return v1.PodSucceeded
	case p.Finished:
		return v1.PodFailed
	case allRan:
		return v1.PodRunning
	default:
		return v1.PodPending
	}
}

func (p *planner) settling() bool {
	if p.ending() {
		return !p.Finished && p.jobs[job{kind: jobStopSandbox}].failures == 0
	}
	for j, state := range p.jobs {
		firstTry := state.running && state.failures == 0
		if firstTry && (j.kind != jobMount || !p.Sandbox.Mounted) {
			return true
		}
	}
	return slices.ContainsFunc(p.members, func(m Member) bool {
		current := p.current(m.Name)
		return current.alive() && (current.SteadyAt.After(p.now) || awaitsProof(m, current) && current.Since.Add(provingTime).After(p.now))
	})
}

func (p *planner) containerStatus(m Member) v1.ContainerStatus {
	current := p.current(m.Name)
	status := v1.ContainerStatus{
		Name: m.Name, Image: m.Image, Started: new(false), VolumeMounts: mountStatuses(m, current),
		AllocatedResources: m.Resources.Requests.DeepCopy(),
	}
	if current == nil {
		if p.Finished && m.role == roleMain && p.initTurn() == len(p.Pod.Spec.InitContainers) {
			status.State.Terminated = provider.UnknownExit()
		} else {
			status.State.Waiting = p.waiting(m, nil)
		}
		return status
	}
	status.ContainerID = p.scheme + "://" + p.containerID(m.Name, current)
	status.Image, status.ImageID, status.RestartCount = current.Image, current.ImageID, current.Attempt
	status.User, status.Resources = current.User.DeepCopy(), m.Resources.DeepCopy()
	if current.alive() {
		status.Resources = current.Resources.DeepCopy()
	}
	if previous := p.Containers[m.Name].Previous; previous != nil {
		status.LastTerminationState.Terminated = previous.Exit.DeepCopy()
	}
	switch {
	case p.awaitsRestart(m):
		status.State.Waiting = p.waiting(m, current)
		status.LastTerminationState.Terminated = current.Exit.DeepCopy()
	case current.ended():
		status.State.Terminated = current.Exit.DeepCopy()
		status.Ready = m.role == roleInit && current.succeeded()
	case !current.PostStartDone && current.Stopping == nil:
		status.State.Waiting = p.waiting(m, nil)
	default:
		status.State.Running = &v1.ContainerStateRunning{StartedAt: metav1.NewTime(current.StartedAt)}
		status.Started = new(current.started())
		status.Ready = current.started() && current.Ready && !p.Sandbox.Outdated && (m.role == roleMain || m.role == roleSidecar)
	}
	return status
}

// waiting says why a container is not running; last is its ended run, if any.
func (p *planner) waiting(m Member, last *run) *v1.ContainerStateWaiting {
	if failed := p.jobs[job{jobStart, m.Name}]; failed.failures > 0 {
		return &v1.ContainerStateWaiting{Reason: failed.reason, Message: failed.message}
	}
	if delay := backOff(m, last); delay > 0 {
		return &v1.ContainerStateWaiting{
			Reason:  "CrashLoopBackOff",
			Message: fmt.Sprintf("back-off %s restarting failed container=%s pod=%s", delay, m.Name, describe(p.Pod)),
		}
	}
	waiting := &v1.ContainerStateWaiting{Reason: "ContainerCreating"}
	if len(p.Pod.Spec.InitContainers) > 0 {
		waiting.Reason = "PodInitializing"
	}
	if !p.Sandbox.Mounted {
		waiting.Message = p.jobs[job{kind: jobMount}].message
	} else {
		waiting.Message = p.jobs[job{kind: jobStartSandbox}].message
	}
	return waiting
}

func mountStatuses(m Member, current *run) []v1.VolumeMountStatus {
	var statuses []v1.VolumeMountStatus
	for _, mount := range m.VolumeMounts {
		status := v1.VolumeMountStatus{Name: mount.Name, MountPath: mount.MountPath, ReadOnly: mount.ReadOnly}
		if mount.ReadOnly {
			status.RecursiveReadOnly = new(v1.RecursiveReadOnlyDisabled)
			if current != nil && slices.Contains(current.RecursiveReadOnly, mount.MountPath) {
				status.RecursiveReadOnly = new(v1.RecursiveReadOnlyEnabled)
			}
		}
		statuses = append(statuses, status)
	}
	return statuses
}
