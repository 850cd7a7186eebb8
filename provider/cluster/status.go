package cluster

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonDeleted     = "RemotePodDeleted"
	reasonUnreachable = "RemoteUnreachable"
	reasonRejected    = "RemoteRejected"
	reasonRemoteError = "RemoteError"
	reasonConfigError = "CreateContainerConfigError"
)

// sighting is what is known of a pod's remote one.
type sighting struct {
	// remote is its last state, and nil if it was never seen.
	remote *v1.Pod
	// gone says that it does not exist, and never will again.
	gone bool
	// interrupted says that its deletion began before it had ended.
	interrupted bool
}

// see takes in a newer state of the pod, or a pod that has taken its name.
func (s *sighting) see(remote *v1.Pod) {
	switch {
	case s.gone:
	case s.remote != nil && s.remote.UID != remote.UID:
		s.gone = true
	case s.remote == nil || !provider.IsTerminal(s.remote.Status.Phase) || provider.IsTerminal(remote.Status.Phase):
		s.remote = remote
		// A pod that has ended is deleted with no grace period.
		grace := remote.DeletionGracePeriodSeconds
		s.interrupted = s.interrupted || grace != nil && (*grace > 0 || !provider.IsTerminal(remote.Status.Phase))
	}
}

func (s *sighting) ended() bool {
	return s.gone || s.remote != nil && provider.IsTerminal(s.remote.Status.Phase)
}

// status reports the pod. held is what keeps the provider from getting on with it, if anything.
func (s *sighting) status(home *v1.Pod, stopping bool, held *provider.Problem) provider.Status {
	var status provider.Status
	switch {
	case s.remote != nil:
		status = mirrorStatus(home, s.remote)
	case s.gone:
	case wasSubmitted(home) || stopping:
		return provider.Status{
			Phase: home.Status.Phase, Reason: home.Status.Reason, Message: home.Status.Message,
			SandboxReady: conditionOf(home, v1.PodReadyToStartContainers).Status == v1.ConditionTrue,
		}
	default:
		status.Phase = v1.PodPending
	}
	if s.ended() {
		s.finish(&status, stopping)
	} else if len(status.Containers) == 0 {
		s.wait(&status, home, held)
	}
	return status
}

// wait describes a pod that no remote kubelet has reported yet.
func (s *sighting) wait(status *provider.Status, home *v1.Pod, held *provider.Problem) {
	if s.remote != nil && !isGated(s.remote) {
		if scheduled := conditionOf(s.remote, v1.PodScheduled); scheduled.Reason == v1.PodReasonUnschedulable {
			held = &provider.Problem{Reason: scheduled.Reason, Message: "in the remote cluster: " + scheduled.Message}
		}
	}
	state := v1.ContainerStateWaiting{Reason: "ContainerCreating"}
	if held != nil {
		state.Reason, state.Message = held.Reason, held.Message
		status.Reason, status.Message = held.Reason, held.Message
	} else if status.Settling = true; len(home.Spec.InitContainers) > 0 {
		state.Reason = "PodInitializing"
	}
	waiting := func(containers []v1.Container) (statuses []v1.ContainerStatus) {
		for i := range containers {
			statuses = append(statuses, waitingStatus(&containers[i], state))
		}
		return statuses
	}
	status.InitContainers, status.Containers = waiting(home.Spec.InitContainers), waiting(home.Spec.Containers)
}

func waitingStatus(container *v1.Container, state v1.ContainerStateWaiting) v1.ContainerStatus {
	return v1.ContainerStatus{Name: container.Name, Image: container.Image, Started: new(false), State: v1.ContainerState{Waiting: &state}}
}

// finish fails a pod that the remote cluster cut short, however its containers ended.
func (s *sighting) finish(status *provider.Status, stopping bool) {
	endedUnseen := !provider.IsTerminal(status.Phase)
	for _, list := range [][]v1.ContainerStatus{status.InitContainers, status.Containers, status.EphemeralContainers} {
		for i := range list {
			if c := &list[i]; c.State.Running != nil || endedUnseen && c.State.Terminated == nil {
				c.State, c.Ready, c.Started = v1.ContainerState{Terminated: provider.UnknownExit()}, false, new(false)
			}
		}
	}
	status.SandboxReady, status.ResizeError = false, ""
	if endedUnseen {
		status.Phase = v1.PodFailed
	}
	var disruption v1.PodCondition
	if s.remote != nil {
		disruption = conditionOf(s.remote, v1.DisruptionTarget)
	}
	if stopping || status.Reason != "" {
		status.Disrupted = status.Reason != "" && disruption.Status == v1.ConditionTrue
		return
	}
	cutShort := endedUnseen || s.interrupted
	switch {
	case disruption.Status == v1.ConditionTrue && (cutShort || status.Phase == v1.PodFailed):
		status.Phase, status.Reason, status.Disrupted = v1.PodFailed, provider.ReasonEvicted, true
		status.Message = fmt.Sprintf("The remote cluster evicted the pod (%s): %s", disruption.Reason, disruption.Message)
	case cutShort && s.remote != nil && hostsOutdated(s.remote):
		status.Phase, status.Reason, status.Disrupted = v1.PodFailed, reasonAddressChanged, true
		status.Message = "The pod was ended, as it got a new address in the remote cluster, and its " + hostsPath + " has the old one."
	case cutShort:
		status.Phase, status.Reason, status.Message = v1.PodFailed, reasonDeleted, "The pod was deleted in the remote cluster."
	}
}

func mirrorStatus(home, remote *v1.Pod) provider.Status {
	status := provider.Status{
		Phase: remote.Status.Phase, Reason: remote.Status.Reason, Message: remote.Status.Message,
		InitContainers:      mirrorContainers(remote.Spec.InitContainers, remote.Status.InitContainerStatuses, remote),
		Containers:          mirrorContainers(remote.Spec.Containers, remote.Status.ContainerStatuses, remote),
		EphemeralContainers: remote.Status.DeepCopy().EphemeralContainerStatuses,
	}
	if status.Phase == v1.PodUnknown {
		status.Phase = home.Status.Phase
	}
	status.PodIPs = addressesOf(remote)
	sandbox := conditionOf(remote, v1.PodReadyToStartContainers).Status
	status.SandboxReady = sandbox == v1.ConditionTrue || sandbox == "" && len(status.PodIPs) > 0

	// When a remote node goes silent, only this condition is changed.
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

// mirrorContainers follows the spec's order, and leaves out what the remote cluster injected.
func mirrorContainers(specs []v1.Container, reported []v1.ContainerStatus, remote *v1.Pod) []v1.ContainerStatus {
	asked := lastApplied(remote).Resources
	var statuses []v1.ContainerStatus
	for i := range specs {
		resources, ours := asked[specs[i].Name]
		found := statusNamed(reported, specs[i].Name)
		if found == nil || !ours && len(asked) > 0 {
			continue
		}
		status := found.DeepCopy()
		hideHosts(status)
		// The remote cluster's defaults would look like a resize that never completes.
		if ours && status.Resources != nil && sameSize(status.Resources, &specs[i].Resources) {
			status.Resources, status.AllocatedResources = resources.DeepCopy(), resources.Requests.DeepCopy()
		}
		statuses = append(statuses, *status)
	}
	return statuses
}

func sameSize(a, b *v1.ResourceRequirements) bool {
	size := func(r *v1.ResourceRequirements) [4]int64 {
		return [4]int64{r.Requests.Cpu().MilliValue(), r.Requests.Memory().Value(), r.Limits.Cpu().MilliValue(), r.Limits.Memory().Value()}
	}
	return size(a) == size(b)
}

func statusNamed(statuses []v1.ContainerStatus, name string) *v1.ContainerStatus {
	if i := slices.IndexFunc(statuses, func(c v1.ContainerStatus) bool { return c.Name == name }); i >= 0 {
		return &statuses[i]
	}
	return nil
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

// wasSubmitted reports whether the home pod tells of a remote one that may have run.
func wasSubmitted(home *v1.Pod) bool {
	return provider.SubmissionOf(home).Stage == provider.Submitted || home.Status.Phase == v1.PodRunning ||
		slices.ContainsFunc(allStatuses(home), func(c v1.ContainerStatus) bool { return c.ContainerID != "" })
}

// sameWishes reports whether two copies of a home pod differ in nothing that crosses.
func sameWishes(a, b *v1.Pod) bool {
	same := equality.Semantic.DeepEqual
	return same(a.Labels, b.Labels) && same(a.Annotations, b.Annotations) && same(&a.Spec, &b.Spec)
}
