package mock

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// These annotations script a pod's behaviour.
const (
	annotationPrefix     = "mock.virtual-kubelet.io/"
	startDelayAnnotation = annotationPrefix + "start-delay"
	runTimeAnnotation    = annotationPrefix + "run-time"
	exitCodeAnnotation   = annotationPrefix + "exit-code"
)

// script is how a pod's containers behave.
type script struct {
	startDelay, runTime time.Duration
	exitCode            int32
	// ends is false for containers that run until they are stopped.
	ends bool
}

// scriptOf refuses an annotation that it cannot read, rather than run the pod as if that were absent.
func scriptOf(pod *v1.Pod) (script, *provider.Rejection) {
	s := script{ends: pod.Spec.RestartPolicy == v1.RestartPolicyNever || pod.Spec.RestartPolicy == v1.RestartPolicyOnFailure}
	// The keys are sorted, so that the message does not depend on the map's order.
	for _, key := range slices.Sorted(maps.Keys(pod.Annotations)) {
		if !strings.HasPrefix(key, annotationPrefix) {
			continue
		}
		if wanted := s.set(key, strings.TrimSpace(pod.Annotations[key])); wanted != "" {
			message := fmt.Sprintf("metadata.annotations[%s]: got %.64q, want %s", key, pod.Annotations[key], wanted)
			return s, &provider.Rejection{Reason: provider.ReasonUnsupportedField, Message: message}
		}
	}
	return s, nil
}

// set applies one annotation. If its key or value is invalid, set describes what is allowed.
func (s *script) set(key, value string) (wanted string) {
	switch key {
	case startDelayAnnotation, runTimeAnnotation:
		length, err := time.ParseDuration(value)
		if err != nil || length < 0 {
			return "a duration with its unit, such as 500ms or 2m"
		}
		if key == startDelayAnnotation {
			s.startDelay = length
		} else {
			s.runTime, s.ends = length, true
		}
	case exitCodeAnnotation:
		code, err := strconv.ParseUint(value, 10, 8)
		if err != nil {
			return "a number from 0 to 255"
		}
		s.exitCode, s.ends = int32(code), true
	default:
		return "no such annotation: there are start-delay, run-time and exit-code"
	}
	return ""
}

// Trim drops from a pod what neither this provider nor admission reads, since a
// mock node may hold very many.
func Trim(pod *v1.Pod) {
	delete(pod.Annotations, v1.LastAppliedConfigAnnotation)
	spec := &pod.Spec
	spec.Volumes, spec.SecurityContext, spec.TopologySpreadConstraints, spec.ImagePullSecrets = nil, nil, nil, nil
	if spec.Affinity != nil {
		spec.Affinity.PodAffinity, spec.Affinity.PodAntiAffinity = nil, nil
	}
	for _, list := range [][]v1.Container{spec.InitContainers, spec.Containers} {
		for i, c := range list {
			list[i] = v1.Container{Name: c.Name, Image: c.Image, Ports: c.Ports, Resources: c.Resources, RestartPolicy: c.RestartPolicy}
		}
	}
}

// These are the timings of the kubelet's CrashLoopBackOff.
const firstBackOff, longestBackOff, backOffResetAfter = 10 * time.Second, 5 * time.Minute, 10 * time.Minute

// advance sets the status that the script gives the pod now, and returns when that next changes, if ever.
// It replaces the status's lists and never writes into them, because an adopted status shares them with its pod.
func (p *simulatedPod) advance(pod *v1.Pod, s script, now time.Time) (next time.Time) {
	if startAt := p.admittedAt.Add(s.startDelay); p.Phase != v1.PodRunning && now.Before(startAt) {
		p.Phase = v1.PodPending
		return startAt
	}
	var inits, containers, ephemerals []v1.ContainerStatus
	for i := range pod.Spec.InitContainers {
		spec := &pod.Spec.InitContainers[i]
		init := statusNamed(p.InitContainers, spec.Name)
		if podspec.IsSidecar(spec) {
			init = asRunning(init, pod.UID, spec.Image, now)
		} else if init.State.Terminated == nil {
			init = asExited(asRunning(init, pod.UID, spec.Image, now), 0, now)
			init.Ready = true
		}
		inits = append(inits, withResources(init, spec))
	}
	allEnded := true
	for i := range pod.Spec.Containers {
		spec := &pod.Spec.Containers[i]
		container, due := s.advanceContainer(pod, spec, statusNamed(p.Containers, spec.Name), now)
		containers = append(containers, withResources(container, spec))
		allEnded = allEnded && container.State.Terminated != nil
		if !due.IsZero() && (next.IsZero() || due.Before(next)) {
			next = due
		}
	}
	for i := range pod.Spec.EphemeralContainers {
		spec := &pod.Spec.EphemeralContainers[i]
		ephemeral := asRunning(statusNamed(p.EphemeralContainers, spec.Name), pod.UID, spec.Image, now)
		ephemeral.Ready = false
		ephemerals = append(ephemerals, ephemeral)
	}
	p.Phase = v1.PodRunning
	p.SandboxReady = true
	p.InitContainers, p.Containers, p.EphemeralContainers = inits, containers, ephemerals
	if allEnded {
		p.finish(now)
	}
	return next
}

// advanceContainer takes a main container through its runs and restarts.
func (s script) advanceContainer(pod *v1.Pod, spec *v1.Container, c v1.ContainerStatus, now time.Time) (_ v1.ContainerStatus, next time.Time) {
	for c.State.Terminated == nil {
		if last := c.LastTerminationState.Terminated; c.State.Waiting != nil && last != nil {
			if restartAt := last.FinishedAt.Add(backOff(c.RestartCount, last)); now.Before(restartAt) {
				return c, restartAt
			}
			c.RestartCount++
		}
		c = asRunning(c, pod.UID, spec.Image, now)
		if !s.ends {
			break
		}
		endAt := c.State.Running.StartedAt.Add(s.runTime)
		if now.Before(endAt) {
			return c, endAt
		}
		c = asExited(c, s.exitCode, endAt)
		if policy := pod.Spec.RestartPolicy; policy == v1.RestartPolicyAlways || policy == v1.RestartPolicyOnFailure && s.exitCode != 0 {
			c.LastTerminationState = c.State
			c.State = v1.ContainerState{Waiting: &v1.ContainerStateWaiting{
				Reason:  "CrashLoopBackOff",
				Message: fmt.Sprintf("back-off %s restarting failed container=%s", backOff(c.RestartCount, c.State.Terminated), c.Name),
			}}
		}
	}
	return c, time.Time{}
}

func backOff(restarts int32, last *v1.ContainerStateTerminated) time.Duration {
	if restarts == 0 || last.FinishedAt.Sub(last.StartedAt.Time) > backOffResetAfter {
		return 0
	}
	return min(firstBackOff<<min(restarts-1, 16), longestBackOff)
}

// finish makes every running container exit with code 0. The pod succeeds if its main containers did.
func (p *simulatedPod) finish(now time.Time) {
	p.Status = clone(&p.Status)
	for _, list := range [][]v1.ContainerStatus{p.InitContainers, p.Containers, p.EphemeralContainers} {
		for i, c := range list {
			if c.State.Running != nil {
				list[i] = asExited(c, 0, now)
			} else if c.State.Waiting != nil && c.LastTerminationState.Terminated != nil {
				list[i].State, list[i].LastTerminationState = c.LastTerminationState, v1.ContainerState{}
			}
		}
	}
	failed := func(c v1.ContainerStatus) bool { return c.State.Terminated == nil || c.State.Terminated.ExitCode != 0 }
	switch {
	case p.Phase != v1.PodRunning:
		p.Phase, p.InitContainers, p.Containers = v1.PodFailed, nil, nil // nothing ever ran
	case slices.ContainsFunc(p.Containers, failed):
		p.Phase = v1.PodFailed
	default:
		p.Phase = v1.PodSucceeded
	}
	p.SandboxReady = false
}

func statusNamed(statuses []v1.ContainerStatus, name string) v1.ContainerStatus {
	for i := range statuses {
		if statuses[i].Name == name {
			return statuses[i]
		}
	}
	return v1.ContainerStatus{Name: name}
}

// asRunning returns the container running the image, restarted if it ran another.
func asRunning(container v1.ContainerStatus, pod types.UID, image string, now time.Time) v1.ContainerStatus {
	if container.State.Running != nil && container.Image != image {
		container.LastTerminationState = asExited(container, 0, now).State
		container.State = v1.ContainerState{}
		container.RestartCount++
	}
	if container.State.Running == nil {
		container.State = v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: metav1.NewTime(now)}}
		container.ContainerID = fmt.Sprintf("mock://%s-%s-%d", pod, container.Name, container.RestartCount)
		container.Image, container.ImageID = image, "mock://"+image
	}
	container.Ready, container.Started = true, new(true)
	return container
}

// withResources returns the container with the resources of its spec allocated and applied.
func withResources(container v1.ContainerStatus, spec *v1.Container) v1.ContainerStatus {
	container.Resources, container.AllocatedResources = spec.Resources.DeepCopy(), spec.Resources.Requests.DeepCopy()
	return container
}

func asExited(container v1.ContainerStatus, code int32, at time.Time) v1.ContainerStatus {
	reason := "Completed"
	if code != 0 {
		reason = "Error"
	}
	container.State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
		ExitCode:    code,
		Reason:      reason,
		StartedAt:   container.State.Running.StartedAt,
		FinishedAt:  metav1.NewTime(at),
		ContainerID: container.ContainerID,
	}}
	container.Ready, container.Started = false, new(false)
	return container
}
