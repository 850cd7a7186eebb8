package supervisor

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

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
	return nil
}
