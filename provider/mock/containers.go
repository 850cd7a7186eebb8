package mock

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// The functions here replace a status's lists and never write into them, because
// an adopted status shares them with its pod.

// start brings every container of the spec to where it rests in a running pod.
func start(status *provider.Status, pod *v1.Pod, now metav1.Time) {
	var inits, containers, ephemerals []v1.ContainerStatus
	for i := range pod.Spec.InitContainers {
		spec := &pod.Spec.InitContainers[i]
		init := find(status.InitContainers, spec.Name)
		if provider.IsSidecar(spec) {
			init = running(init, pod.UID, spec.Image, now)
		} else if init.State.Terminated == nil {
			init = exited(running(init, pod.UID, spec.Image, now), now)
			init.Ready = true
		}
		inits = append(inits, sized(init, spec))
	}
	for i := range pod.Spec.Containers {
		spec := &pod.Spec.Containers[i]
		containers = append(containers, sized(running(find(status.Containers, spec.Name), pod.UID, spec.Image, now), spec))
	}
	for i := range pod.Spec.EphemeralContainers {
		spec := &pod.Spec.EphemeralContainers[i]
		ephemeral := running(find(status.EphemeralContainers, spec.Name), pod.UID, spec.Image, now)
		ephemeral.Ready = false
		ephemerals = append(ephemerals, ephemeral)
	}
	status.Phase, status.SandboxReady = v1.PodRunning, true
	status.InitContainers, status.Containers, status.EphemeralContainers = inits, containers, ephemerals
}

// finish ends whatever runs, with success.
func finish(status *provider.Status, now metav1.Time) {
	*status = clone(status)
	status.Phase, status.SandboxReady = v1.PodSucceeded, false
	for _, list := range [][]v1.ContainerStatus{status.InitContainers, status.Containers, status.EphemeralContainers} {
		for i := range list {
			if list[i].State.Running != nil {
				list[i] = exited(list[i], now)
			}
		}
	}
}

func find(statuses []v1.ContainerStatus, name string) v1.ContainerStatus {
	for i := range statuses {
		if statuses[i].Name == name {
			return statuses[i]
		}
	}
	return v1.ContainerStatus{Name: name}
}

// running returns the container running the image, restarted if it ran another.
func running(container v1.ContainerStatus, pod types.UID, image string, now metav1.Time) v1.ContainerStatus {
	if container.State.Running != nil && container.Image != image {
		container.LastTerminationState = exited(container, now).State
		container.State = v1.ContainerState{}
		container.RestartCount++
	}
	if container.State.Running == nil {
		container.State = v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: now}}
		container.ContainerID = fmt.Sprintf("mock://%s-%s-%d", pod, container.Name, container.RestartCount)
		container.Image, container.ImageID = image, "mock://"+image
	}
	container.Ready, container.Started = true, new(true)
	return container
}

// sized returns the container with the resources of its spec in force.
func sized(container v1.ContainerStatus, spec *v1.Container) v1.ContainerStatus {
	container.Resources, container.AllocatedResources = spec.Resources.DeepCopy(), spec.Resources.Requests.DeepCopy()
	return container
}

func exited(container v1.ContainerStatus, now metav1.Time) v1.ContainerStatus {
	container.State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
		Reason:      "Completed",
		StartedAt:   container.State.Running.StartedAt,
		FinishedAt:  now,
		ContainerID: container.ContainerID,
	}}
	container.Ready, container.Started = false, new(false)
	return container
}
