package supervisor

import (
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Check refuses what the runtime refuses, and stop signals that this host lacks.
func (s *Supervisor) Check(pod *v1.Pod) error {
	var refused podspec.Refusals
	for _, ctr := range PodContainers(pod) {
		refused.AddNodeLocal(ctr.stopSignal(0) == 0, ctr.Path.Child("lifecycle", "stopSignal"), "this signal is not supported")
	}
	err := s.runtime.Check(pod)
	if refused.Err() == nil {
		return err
	}
	refused.Merge(err)
	return refused.Err()
}

// CheckEphemeral implements provider.EphemeralChecker.
func (s *Supervisor) CheckEphemeral(pod *v1.Pod, index int) error {
	return s.Check(withOnlyEphemeral(pod, PodContainers(pod)[len(pod.Spec.InitContainers)+len(pod.Spec.Containers)+index]))
}
