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

// newCheckpoint starts from what the API server remembers, which is nothing unless
// the pod's checkpoint was lost. Then it keeps finished containers from running again.
func newCheckpoint(pod *v1.Pod) *podCheckpoint {
	c := &podCheckpoint{Pod: pod, Containers: map[string]*containerHistory{}}
	for _, status := range containerStatuses(pod) {
		if status.ContainerID == "" {
			continue
		}
		exit := status.State.Terminated
		if status.State.Waiting != nil {
			exit = status.LastTerminationState.Terminated
		}
		c.Sandbox.Generation = 1
		c.history(status.Name).Current = &containerRun{
			Attempt: status.RestartCount, ContainerID: bareID(status.ContainerID), Image: status.Image, ImageID: status.ImageID,
			Exit: cmp.Or(exit, provider.UnknownExit()), Removed: true,
		}
	}
	return c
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

// findOrphans returns the pods that have runs or a sandbox, but have lost their checkpoint.
func (s *Supervisor) findOrphans() (sets.Set[types.UID], error) {
	sandboxes, err := s.runtime.Sandboxes()
	if err != nil {
		return nil, err
	}
	runs, err := s.runtime.Runs()
	if err != nil {
		return nil, err
	}
	orphans := sets.New(sandboxes...)
	for _, id := range runs {
		uid, _, _ := parseRunID(id)
		orphans.Insert(uid)
	}
	for uid := range s.workers {
		orphans.Delete(uid)
	}
	return orphans, nil
}

func (s *Supervisor) isOrphan(uid types.UID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.orphans.Has(uid)
}

// adoptRuns rebuilds an orphan's checkpoint from what the runtime holds, so that its
// containers are neither run again nor left behind.
func (s *Supervisor) adoptRuns(c *podCheckpoint) error {
	ids, err := s.runtime.Runs()
	if err != nil {
		return err
	}
	for _, id := range ids {
		uid, name, attempt := parseRunID(id)
		if uid != c.Pod.UID {
			continue
		}
		ctr, inSpec := findContainer(c.Pod, name)
		if !inSpec {
			// Of a pod that is gone, the agent knows only the UID.
			pod := *c.Pod
			pod.Spec.Containers = append(slices.Clip(pod.Spec.Containers), v1.Container{Name: name})
			c.Pod = &pod
			ctr, _ = findContainer(c.Pod, name)
		}
		if h := c.history(name); h.Next == nil || h.Next.Attempt < attempt {
			*h = containerHistory{}
			h.Next = c.nextRun(ctr, s.config.Options.MaxBackOff)
			h.Next.Attempt = attempt
			h.Next.ContainerID = newContainerID(id)
		}
	}
	for _, status := range containerStatuses(c.Pod) {
		if h := c.Containers[status.Name]; h != nil && h.Next != nil && h.Next.Attempt == status.RestartCount && status.ContainerID != "" {
			h.Next.restore(status)
		}
	}
	s.adoptSandbox(c)
	return nil
}

// adoptSandbox keeps an orphan's sandbox. Starting it again would change the address under its containers.
func (s *Supervisor) adoptSandbox(c *podCheckpoint) {
	if !s.runtime.HasSandbox(c.Pod) {
		c.Sandbox.Generation++ // so that init containers run again
		return
	}
	ips := s.runtime.Addresses(c.Pod)
	// Only a container shows that the sandbox's start had finished.
	if len(ips) > 0 && len(c.Containers) > 0 {
		c.Sandbox.Mounted = true
		c.Sandbox.recordStart(ips, s.nodeIPs())
	}
}

// restore takes from a run's status what the runtime does not know, so that the
// run keeps its ID and its readiness, and its hook does not run again.
func (r *containerRun) restore(status v1.ContainerStatus) {
	r.ContainerID = bareID(status.ContainerID)
	r.ImageID = status.ImageID
	r.User = status.User
	r.Image = cmp.Or(status.Image, r.Image)
	if status.State.Running != nil {
		r.PostStartDone = true
		r.StartupPassed = ptr.Deref(status.Started, false)
		r.Ready = status.Ready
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
