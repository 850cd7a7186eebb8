package cluster

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonDeleted     = "RemotePodDeleted"
	reasonUnreachable = "RemoteUnreachable"
	reasonRejected    = "RemoteRejected"
	reasonRemoteError = "RemoteError"
	reasonNotRouted   = "PodsNotRouted"
	reasonConfigError = "CreateContainerConfigError"
)

// reportLocked returns the status for the agent. Once that is a terminal one, it is final.
func (c *cluster) reportLocked(p *trackedPod) provider.Status {
	p.advance(podEvent{kind: eventReported})
	waiting := p.lastSync.waiting
	if c.conn == nil {
		waiting = provider.Problem{Reason: reasonUnreachable, Message: c.outage}
	}
	status := p.status(waiting)
	status.OffHost = true
	c.withholdAddressesLocked(p, &status)
	if status.Finished() {
		return status
	}
	status.ResizeError = cmp.Or(p.lastSync.resizeError, status.ResizeError)
	for i := range p.home.Spec.EphemeralContainers {
		container := asContainer(&p.home.Spec.EphemeralContainers[i])
		if err := c.CheckEphemeral(p.home, i); err != nil && containerStatus(p.remote, container.Name).Name == "" {
			status.EphemeralContainers = append(status.EphemeralContainers,
				waitingStatus(container, v1.ContainerStateWaiting{Reason: reasonConfigError, Message: err.Error()}))
		}
	}
	return status
}

// withholdAddressesLocked keeps remote addresses out of home's EndpointSlices, where they may be
// another pod's. Those that an earlier agent published stay, as the pod may be serving at them.
func (c *cluster) withholdAddressesLocked(p *trackedPod, status *provider.Status) {
	if c.settings.PodsRouted || len(status.PodIPs) == 0 || slices.Equal(status.PodIPs, addressesOf(p.home)) {
		return
	}
	status.UnroutedIPs = status.PodIPs
	status.PodIPs = nil
	if !p.notRoutedRecorded && p.home.Name != "" && conditionOf(p.home, provider.RemoteAddressCondition).Status == "" {
		effect := "this cluster's Services leave the pod out"
		if c.settings.gateway {
			effect = "this cluster's Services reach the pod through the gateway, over TCP only"
		}
		c.host.Observer.Event(provider.Event{Pod: p.home, Reason: reasonNotRouted, Message: fmt.Sprintf(
			"The pod's address in the remote cluster, %s, is not published, so %s. "+
				"If the two pod networks are routed, give the node VKUBELET_PODS_ROUTED=true.", strings.Join(status.UnroutedIPs, " and "), effect)})
	}
	p.notRoutedRecorded = true
}

// status builds the pod's status. waiting, if set, says why the provider cannot start the pod.
func (l *podLifecycle) status(waiting provider.Problem) provider.Status {
	var status provider.Status
	switch {
	case l.remote != nil:
		status = translateStatus(l.home, l.remote)
	case l.state == podUnobserved, l.state == podTerminating:
		// Nothing is known of the remote pod yet, so the home pod's status stands.
		return provider.Status{
			Phase: l.home.Status.Phase, Reason: l.home.Status.Reason, Message: l.home.Status.Message,
			SandboxReady: conditionOf(l.home, v1.PodReadyToStartContainers).Status == v1.ConditionTrue,
		}
	default:
		status.Phase = v1.PodPending
	}
	if l.ended() {
		l.setFinalStatus(&status)
	} else if len(status.Containers) == 0 {
		l.setWaitingStatus(&status, waiting)
	}
	return status
}

// setWaitingStatus describes a pod that no remote kubelet has reported yet.
func (l *podLifecycle) setWaitingStatus(status *provider.Status, waiting provider.Problem) {
	if l.remote != nil && !isGated(l.remote) {
		if scheduled := conditionOf(l.remote, v1.PodScheduled); scheduled.Reason == v1.PodReasonUnschedulable {
			waiting = provider.Problem{Reason: scheduled.Reason, Message: "in the remote cluster: " + scheduled.Message}
		}
	}
	state := v1.ContainerStateWaiting{Reason: waiting.Reason, Message: waiting.Message}
	status.Settling = waiting.Reason == ""
	switch {
	case waiting.Reason != "":
		status.Reason, status.Message = waiting.Reason, waiting.Message
	case len(l.home.Spec.InitContainers) > 0:
		state.Reason = "PodInitializing"
	default:
		state.Reason = "ContainerCreating"
	}
	allWaiting := func(containers []v1.Container) (statuses []v1.ContainerStatus) {
		for i := range containers {
			statuses = append(statuses, waitingStatus(&containers[i], state))
		}
		return statuses
	}
	status.InitContainers, status.Containers = allWaiting(l.home.Spec.InitContainers), allWaiting(l.home.Spec.Containers)
}

func waitingStatus(container *v1.Container, state v1.ContainerStateWaiting) v1.ContainerStatus {
	return v1.ContainerStatus{Name: container.Name, Image: container.Image, Started: new(false), State: v1.ContainerState{Waiting: &state}}
}

// setFinalStatus completes the status of a pod that has ended. A pod that the remote
// cluster deleted or evicted is Failed, whatever its containers' exit codes.
func (l *podLifecycle) setFinalStatus(status *provider.Status) {
	endedUnseen := !provider.IsTerminal(status.Phase)
	for _, list := range [][]v1.ContainerStatus{status.InitContainers, status.Containers, status.EphemeralContainers} {
		for i := range list {
			if c := &list[i]; c.State.Running != nil || endedUnseen && c.State.Terminated == nil {
				c.State = v1.ContainerState{Terminated: provider.UnknownExit()}
				c.Ready, c.Started = false, new(false)
			}
		}
	}
	status.SandboxReady, status.ResizeError = false, ""
	if endedUnseen {
		status.Phase = v1.PodFailed
	}
	var disruption v1.PodCondition
	if l.remote != nil {
		disruption = conditionOf(l.remote, v1.DisruptionTarget)
	}
	if l.stopBy != nil || status.Reason != "" {
		status.Disrupted = status.Reason != "" && disruption.Status == v1.ConditionTrue
		return
	}
	cutShort := endedUnseen || l.deletedEarly
	if cutShort {
		status.Phase = v1.PodFailed
	}
	switch {
	case disruption.Status == v1.ConditionTrue && status.Phase == v1.PodFailed:
		status.Reason, status.Disrupted = provider.ReasonEvicted, true
		status.Message = fmt.Sprintf("The remote cluster evicted the pod (%s): %s", disruption.Reason, disruption.Message)
	case cutShort && l.remote != nil && hostsOutdated(l.remote):
		status.Reason, status.Disrupted = reasonAddressChanged, true
		status.Message = "The pod was ended, as it got a new address in the remote cluster, and its " + hostsPath + " has the old one."
	case cutShort:
		status.Reason, status.Message = reasonDeleted, "The pod was deleted in the remote cluster."
	}
}

func translateStatus(home, remote *v1.Pod) provider.Status {
	status := provider.Status{
		Phase: remote.Status.Phase, Reason: remote.Status.Reason, Message: remote.Status.Message,
		InitContainers:      translateContainerStatuses(remote, remote.Spec.InitContainers),
		Containers:          translateContainerStatuses(remote, remote.Spec.Containers),
		EphemeralContainers: remote.Status.DeepCopy().EphemeralContainerStatuses,
		PodIPs:              addressesOf(remote),
	}
	if status.Phase == v1.PodUnknown {
		status.Phase = home.Status.Phase
	}
	sandbox := conditionOf(remote, v1.PodReadyToStartContainers).Status
	status.SandboxReady = sandbox == v1.ConditionTrue || sandbox == "" && len(status.PodIPs) > 0

	// When a remote node stops reporting, the node controller changes only the pod's Ready condition.
	if conditionOf(remote, v1.PodReady).Status != v1.ConditionTrue && conditionOf(remote, v1.ContainersReady).Status == v1.ConditionTrue {
		for i := range status.Containers {
			status.Containers[i].Ready = false
		}
	}
	if pending := conditionOf(remote, v1.PodResizePending); pending.Status == v1.ConditionTrue {
		status.ResizeError = fmt.Sprintf("in the remote cluster: %s: %s", pending.Reason, pending.Message)
	} else if progress := conditionOf(remote, v1.PodResizeInProgress); progress.Reason == v1.PodReasonError {
		status.ResizeError = "in the remote cluster: " + progress.Message
	}
	return status
}

// translateContainerStatuses follows the spec's order, and leaves out what the remote cluster injected.
func translateContainerStatuses(remote *v1.Pod, specs []v1.Container) (statuses []v1.ContainerStatus) {
	asked := lastApplied(remote).Resources
	for i := range specs {
		resources, ours := asked[specs[i].Name]
		found := containerStatus(remote, specs[i].Name)
		if found.Name == "" || !ours && len(asked) > 0 {
			continue
		}
		status := found.DeepCopy()
		hideHostsVolume(status)
		// The remote cluster's defaults (as from a LimitRange) would look like a resize that never completes.
		if ours && status.Resources != nil && sameCPUAndMemory(status.Resources, &specs[i].Resources) {
			status.Resources, status.AllocatedResources = resources.DeepCopy(), resources.Requests.DeepCopy()
		}
		statuses = append(statuses, *status)
	}
	return statuses
}

func sameCPUAndMemory(a, b *v1.ResourceRequirements) bool {
	size := func(r *v1.ResourceRequirements) [4]int64 {
		return [4]int64{r.Requests.Cpu().MilliValue(), r.Requests.Memory().Value(), r.Limits.Cpu().MilliValue(), r.Limits.Memory().Value()}
	}
	return size(a) == size(b)
}

// containerStatus is the zero value if the pod is nil, or has no status for the container.
func containerStatus(pod *v1.Pod, name string) v1.ContainerStatus {
	if pod != nil {
		for _, status := range allStatuses(pod) {
			if status.Name == name {
				return status
			}
		}
	}
	return v1.ContainerStatus{}
}

func allStatuses(pod *v1.Pod) []v1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
}

// conditionOf is the zero value for a condition that the pod lacks.
func conditionOf(pod *v1.Pod, kind v1.PodConditionType) v1.PodCondition {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.PodCondition{}
}

func addressesOf(pod *v1.Pod) (addresses []string) {
	for _, ip := range pod.Status.PodIPs {
		addresses = append(addresses, ip.IP)
	}
	return addresses
}
