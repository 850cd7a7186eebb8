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
		PodIPs:       slices.Clone(p.checkpoint.Sandbox.IPs),
		Settling:     p.settling(),
		ResizeError:  p.resizeError(),
	}
	if p.checkpoint.Finished && p.checkpoint.Failure != nil {
		status.Phase = v1.PodFailed
		status.Reason = p.checkpoint.Failure.Reason
		status.Message = p.checkpoint.Failure.Message
		status.Disrupted = p.checkpoint.Failure.disrupted()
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
	for _, c := range p.checkpoint.Pod.Spec.Containers {
		current := p.checkpoint.current(c.Name)
		allRan = allRan && current != nil && (current.PostStartDone || current.ended() || current.Attempt > 0)
		allSucceeded = allSucceeded && current.succeeded()
	}
	switch {
	case p.checkpoint.Finished && allSucceeded:
		return v1.PodSucceeded
	case p.checkpoint.Finished:
		return v1.PodFailed
	case allRan:
		return v1.PodRunning
	default:
		return v1.PodPending
	}
}

// settling reports whether something in flight is about to outdate the status.
func (p *planner) settling() bool {
	if p.checkpoint.terminating() {
		return !p.checkpoint.Finished && p.operations[opKey{kind: opStopSandbox}].failures == 0
	}
	for key, state := range p.operations {
		firstTry := state.running && state.failures == 0
		if firstTry && (key.kind != opMount || !p.checkpoint.Sandbox.Mounted) {
			return true
		}
	}
	return slices.ContainsFunc(p.members, func(m Member) bool {
		current := p.checkpoint.current(m.Name)
		return current.alive() && (current.SteadyAt.After(p.now) || awaitsProof(m, current) && current.Since.Add(provingTime).After(p.now))
	})
}

func (p *planner) containerStatus(m Member) v1.ContainerStatus {
	current := p.checkpoint.current(m.Name)
	status := v1.ContainerStatus{
		Name: m.Name, Image: m.Image, Started: new(false), VolumeMounts: mountStatuses(m, current),
		AllocatedResources: m.Resources.Requests.DeepCopy(),
	}
	if current == nil {
		if p.checkpoint.Finished && m.role == roleMain && p.nextInitContainer() == len(p.checkpoint.Pod.Spec.InitContainers) {
			status.State.Terminated = provider.UnknownExit()
		} else {
			status.State.Waiting = p.waiting(m, nil)
		}
		return status
	}
	status.ContainerID = p.scheme + "://" + p.checkpoint.containerID(m.Name, current)
	status.Image = current.Image
	status.ImageID = current.ImageID
	status.RestartCount = current.Attempt
	status.User = current.User.DeepCopy()
	status.Resources = m.Resources.DeepCopy()
	if current.alive() {
		status.Resources = current.Resources.DeepCopy()
	}
	if previous := p.checkpoint.Containers[m.Name].Previous; previous != nil {
		status.LastTerminationState.Terminated = previous.Exit.DeepCopy()
	}
	switch {
	case p.checkpoint.awaitsRestart(m):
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
		status.Ready = current.started() && current.Ready && !p.checkpoint.Sandbox.Outdated && (m.role == roleMain || m.role == roleSidecar)
	}
	return status
}

// waiting says why a container is not running; last is its ended run, if any.
func (p *planner) waiting(m Member, last *containerRun) *v1.ContainerStateWaiting {
	if failed := p.operations[opKey{opStart, m.Name}]; failed.failures > 0 {
		return &v1.ContainerStateWaiting{Reason: failed.reason, Message: failed.message}
	}
	if why := p.whyInputsNeeded(m); why != "" && !p.checkpoint.terminating() && !p.checkpoint.current(m.Name).alive() {
		return &v1.ContainerStateWaiting{Reason: reasonConfigError, Message: waitingForInputs + ": " + why}
	}
	if delay := backOff(m, last); delay > 0 {
		return &v1.ContainerStateWaiting{
			Reason:  "CrashLoopBackOff",
			Message: fmt.Sprintf("back-off %s restarting failed container=%s pod=%s", delay, m.Name, formatPod(p.checkpoint.Pod)),
		}
	}
	waiting := &v1.ContainerStateWaiting{Reason: "ContainerCreating"}
	if len(p.checkpoint.Pod.Spec.InitContainers) > 0 {
		waiting.Reason = "PodInitializing"
	}
	if !p.checkpoint.Sandbox.Mounted {
		waiting.Message = p.operations[opKey{kind: opMount}].message
	} else {
		waiting.Message = p.operations[opKey{kind: opStartSandbox}].message
	}
	return waiting
}

func mountStatuses(m Member, current *containerRun) []v1.VolumeMountStatus {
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
