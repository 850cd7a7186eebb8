package supervisor

import (
	"cmp"
	"encoding/hex"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

// newRecord starts from what the API server remembers, which is nothing unless
// the pod's record was lost. Then it keeps finished work from running again.
func newRecord(pod *v1.Pod) *record {
	r := &record{Pod: pod, Containers: map[string]*history{}}
	for _, status := range containerStatuses(pod) {
		if status.ContainerID == "" {
			continue
		}
		exit := status.State.Terminated
		if status.State.Waiting != nil {
			exit = status.LastTerminationState.Terminated
		}
		r.Sandbox.Generation = 1
		r.history(status.Name).Current = &run{
			Attempt: status.RestartCount, ContainerID: bareID(status.ContainerID), Image: status.Image, ImageID: status.ImageID,
			Exit: cmp.Or(exit, provider.UnknownExit()), Removed: true,
		}
	}
	return r
}

func containerStatuses(pod *v1.Pod) []v1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
}

// bareID drops the scheme of a status's container ID. It returns nothing for an ID that this
// node cannot have made: others can write a status, and the ID becomes part of paths.
func bareID(inStatus string) string {
	_, id, _ := strings.Cut(inStatus, "://")
	if _, err := hex.DecodeString(id); err != nil {
		return ""
	}
	return id
}

// findStrays returns the pods that have runs or a sandbox, but have lost their record.
func (s *Supervisor) findStrays() (sets.Set[types.UID], error) {
	sandboxes, err := s.runtime.Sandboxes()
	if err != nil {
		return nil, err
	}
	runs, err := s.keeper.List()
	if err != nil {
		return nil, err
	}
	strays := sets.New(sandboxes...)
	for _, id := range runs {
		uid, _, _ := parseRunID(id)
		strays.Insert(uid)
	}
	for uid := range s.pods {
		strays.Delete(uid)
	}
	return strays, nil
}

// adoptRuns rebuilds a stray's record from what the keeper holds, so that its
// containers are neither run again nor left behind.
func (s *Supervisor) adoptRuns(r *record) error {
	ids, err := s.keeper.List()
	if err != nil {
		return err
	}
	for _, id := range ids {
		uid, name, attempt := parseRunID(id)
		if uid != r.Pod.UID {
			continue
		}
		m, inSpec := findMember(r.Pod, name)
		if !inSpec {
			// Of a pod that is gone, the agent knows only the UID.
			pod := *r.Pod
			pod.Spec.Containers = append(slices.Clip(pod.Spec.Containers), v1.Container{Name: name})
			r.Pod = &pod
			m, _ = findMember(r.Pod, name)
		}
		if h := r.history(name); h.Next == nil || h.Next.Attempt < attempt {
			*h = history{}
			h.Next = r.nextRun(m, s.options.MaxBackOff)
			h.Next.Attempt, h.Next.ContainerID = attempt, newContainerID(id)
		}
	}
	for _, status := range containerStatuses(r.Pod) {
		if h := r.Containers[status.Name]; h != nil && h.Next != nil && h.Next.Attempt == status.RestartCount && status.ContainerID != "" {
			h.Next.restore(status)
		}
	}
	s.adoptSandbox(r)
	return nil
}

// adoptSandbox keeps a stray's sandbox. Starting it again would change the address under its containers.
func (s *Supervisor) adoptSandbox(r *record) {
	if !s.runtime.HasSandbox(r.Pod) {
		r.Sandbox.Generation++ // so that init containers run again
		return
	}
	ips := s.nodeIPs
	if runtime, ok := s.runtime.(Readdresser); ok {
		ips = runtime.Addresses(r.Pod)
	}
	// Only a container shows that the sandbox's start had finished.
	if len(ips) > 0 && len(r.Containers) > 0 {
		r.Sandbox.Mounted = true
		r.Sandbox.noteStart(ips, s.nodeIPs)
	}
}

// restore takes from a run's status what the keeper does not know, so that the
// run keeps its ID and its readiness, and its hook does not run again.
func (r *run) restore(status v1.ContainerStatus) {
	r.ContainerID, r.ImageID, r.User = bareID(status.ContainerID), status.ImageID, status.User
	r.Image = cmp.Or(status.Image, r.Image)
	if status.State.Running != nil {
		r.PostStartDone, r.StartupPassed, r.Ready = true, ptr.Deref(status.Started, false), status.Ready
	}
	if status.Resources != nil {
		r.Resources = *status.Resources
	}
	for _, mount := range status.VolumeMounts {
		if ptr.Deref(mount.RecursiveReadOnly, "") == v1.RecursiveReadOnlyEnabled {
			r.RecursiveReadOnly = append(r.RecursiveReadOnly, mount.MountPath)
		}
	}
}
