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
	for _, ctr := range p.containers {
		list := &status.InitContainers
		switch ctr.role {
		case roleMain:
			list = &status.Containers
		case roleEphemeral:
			list = &status.EphemeralContainers
		}
		*list = append(*list, p.containerStatus(ctr))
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
	return slices.ContainsFunc(p.containers, func(ctr PodContainer) bool {
		current := p.checkpoint.current(ctr.Name)
		return current.alive() && (current.SteadyAt.After(p.now) || awaitsProof(ctr, current) && current.Since.Add(provingTime).After(p.now))
	})
}

func (p *planner) containerStatus(ctr PodContainer) v1.ContainerStatus {
	current := p.checkpoint.current(ctr.Name)
	status := v1.ContainerStatus{
		Name: ctr.Name, Image: ctr.Image, Started: new(false), VolumeMounts: mountStatuses(ctr, current),
		AllocatedResources: ctr.Resources.Requests.DeepCopy(),
	}
	if current == nil {
		if p.checkpoint.Finished && ctr.role == roleMain && p.nextInitContainer() == len(p.checkpoint.Pod.Spec.InitContainers) {
			status.State.Terminated = provider.UnknownExit()
		} else {
			status.State.Waiting = p.waiting(ctr, nil)
		}
		return status
	}
	status.ContainerID = p.scheme + "://" + p.checkpoint.containerID(ctr.Name, current)
	status.Image = current.Image
	status.ImageID = current.ImageID
	status.RestartCount = current.Attempt
	status.User = current.User.DeepCopy()
	status.Resources = ctr.Resources.DeepCopy()
	if current.alive() {
		status.Resources = current.Resources.DeepCopy()
	}
	if previous := p.checkpoint.Containers[ctr.Name].Previous; previous != nil {
		status.LastTerminationState.Terminated = previous.Exit.DeepCopy()
	}
	switch {
	case p.checkpoint.awaitsRestart(ctr):
		status.State.Waiting = p.waiting(ctr, current)
		status.LastTerminationState.Terminated = current.Exit.DeepCopy()
	case current.ended():
		status.State.Terminated = current.Exit.DeepCopy()
		status.Ready = ctr.role == roleInit && current.succeeded()
	case !current.PostStartDone && current.Stopping == nil:
		status.State.Waiting = p.waiting(ctr, nil)
	default:
		status.State.Running = &v1.ContainerStateRunning{StartedAt: metav1.NewTime(current.StartedAt)}
		status.Started = new(current.started())
		status.Ready = current.started() && current.Ready && !p.checkpoint.Sandbox.Outdated && (ctr.role == roleMain || ctr.role == roleSidecar)
	}
	return status
}

// waiting says why a container is not running; last is its ended run, if any.
func (p *planner) waiting(ctr PodContainer, last *containerRun) *v1.ContainerStateWaiting {
	if failed := p.operations[opKey{opStart, ctr.Name}]; failed.failures > 0 {
		return &v1.ContainerStateWaiting{Reason: failed.reason, Message: failed.message}
	}
	if why := p.whyInputsNeeded(ctr); why != "" && !p.checkpoint.terminating() && !p.checkpoint.current(ctr.Name).alive() {
		return &v1.ContainerStateWaiting{Reason: reasonConfigError, Message: waitingForInputs + ": " + why}
	}
	if delay := backOff(ctr, last); delay > 0 {
		return &v1.ContainerStateWaiting{
			Reason:  "CrashLoopBackOff",
			Message: fmt.Sprintf("back-off %s restarting failed container=%s pod=%s", delay, ctr.Name, formatPod(p.checkpoint.Pod)),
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

func mountStatuses(ctr PodContainer, current *containerRun) []v1.VolumeMountStatus {
	var statuses []v1.VolumeMountStatus
	for _, mount := range ctr.VolumeMounts {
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
