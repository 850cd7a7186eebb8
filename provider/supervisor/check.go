package supervisor

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// Check refuses what neither the supervisor nor its runtime can do.
func (s *Supervisor) Check(pod *v1.Pod) error {
	var refused podspec.Refusals
	spec := field.NewPath("spec")
	refused.Add(len(pod.Spec.ResourceClaims) > 0, spec.Child("resourceClaims"), "dynamic resource allocation is not supported")
	refused.Add(pod.Spec.RuntimeClassName != nil, spec.Child("runtimeClassName"), "this node has no runtime classes")
	for i, volume := range pod.Spec.Volumes {
		refused.Add(volume.EmptyDir != nil && volume.EmptyDir.Mode != nil,
			spec.Child("volumes").Index(i).Child("emptyDir", "mode"), "not supported")
	}
	for _, m := range Members(pod) {
		checkMember(&refused, m)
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
	return s.Check(withOnlyEphemeral(pod, Members(pod)[len(pod.Spec.InitContainers)+len(pod.Spec.Containers)+index]))
}

func checkMember(r *podspec.Refusals, m Member) {
	r.Add(len(m.VolumeDevices) > 0, m.Path.Child("volumeDevices"), "block volumes are not supported")
	r.AddNodeLocal(m.stopSignal(0) == 0, m.Path.Child("lifecycle", "stopSignal"), "this signal is not supported")
	for i, rule := range m.RestartPolicyRules {
		r.Add(rule.Action != v1.ContainerRestartRuleActionRestart,
			m.Path.Child("restartPolicyRules").Index(i).Child("action"), "only Restart is supported")
	}
	for i, mount := range m.VolumeMounts {
		r.Add(len(mount.BindMountOptions) > 0, m.Path.Child("volumeMounts").Index(i).Child("bindMountOptions"), "not supported")
	}
	for _, kind := range []probe.Kind{probe.Startup, probe.Readiness, probe.Liveness} {
		if spec := kind.Of(m.Container); spec != nil {
			path := m.Path.Child(strings.ToLower(string(kind)) + "Probe")
			r.Add(spec.HTTPGet != nil && spec.HTTPGet.Protocol != nil, path.Child("httpGet", "protocol"), "not supported")
			r.Add(spec.GRPC != nil && spec.GRPC.Mode != nil, path.Child("grpc", "mode"), "not supported")
		}
	}
}
