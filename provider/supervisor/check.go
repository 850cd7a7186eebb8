package supervisor

import (
	"errors"
	"fmt"
	"reflect"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// Refusals gathers the fields of a pod that cannot be honoured, so that its
// author hears of all of them at once.
type Refusals struct {
	messages []string
	// everywhere is set once a refusal holds on every node of the provider.
	everywhere bool
}

// If refuses the field when refused is true, as any node of the provider would.
func (r *Refusals) If(refused bool, path *field.Path, why string) {
	r.IfHere(refused, path, why)
	r.everywhere = r.everywhere || refused
}

// IfHere is If for a refusal that depends on this node's settings or host.
func (r *Refusals) IfHere(refused bool, path *field.Path, why string) {
	if refused {
		r.messages = append(r.messages, fmt.Sprintf("%s: %s", path, why))
	}
}

// Err is a *provider.Rejection, or nil when nothing was refused.
func (r *Refusals) Err() error {
	if len(r.messages) == 0 {
		return nil
	}
	return &provider.Rejection{Reason: "UnsupportedField", Message: strings.Join(r.messages, "; "), Local: !r.everywhere}
}

// Check refuses what neither the supervisor nor its runtime can do.
func (s *Supervisor) Check(pod *v1.Pod) error {
	var refused Refusals
	spec := field.NewPath("spec")
	refused.If(len(pod.Spec.ResourceClaims) > 0, spec.Child("resourceClaims"), "dynamic resource allocation is not supported")
	refused.If(pod.Spec.RuntimeClassName != nil, spec.Child("runtimeClassName"), "this node has no runtime classes")
	for i, volume := range pod.Spec.Volumes {
		refused.If(volume.EmptyDir != nil && volume.EmptyDir.Mode != nil,
			spec.Child("volumes").Index(i).Child("emptyDir", "mode"), "not supported")
	}
	for _, m := range Members(pod) {
		refused.checkMember(m)
	}
	err := s.runtime.Check(pod)
	if len(refused.messages) == 0 {
		return err
	}
	if rejection, ok := errors.AsType[*provider.Rejection](err); ok {
		refused.messages = append(refused.messages, rejection.Message)
		refused.everywhere = refused.everywhere || !rejection.Local
	}
	return refused.Err()
}

// CheckEphemeral implements provider.EphemeralChecker.
func (s *Supervisor) CheckEphemeral(pod *v1.Pod, index int) error {
	return s.Check(withOnlyEphemeral(pod, Members(pod)[len(pod.Spec.InitContainers)+len(pod.Spec.Containers)+index]))
}

func (r *Refusals) checkMember(m Member) {
	r.If(len(m.VolumeDevices) > 0, m.Path.Child("volumeDevices"), "block volumes are not supported")
	r.IfHere(m.stopSignal(0) == 0, m.Path.Child("lifecycle", "stopSignal"), "this signal is not supported")
	for i, rule := range m.RestartPolicyRules {
		r.If(rule.Action != v1.ContainerRestartRuleActionRestart,
			m.Path.Child("restartPolicyRules").Index(i).Child("action"), "only Restart is supported")
	}
	for i, mount := range m.VolumeMounts {
		r.If(len(mount.BindMountOptions) > 0, m.Path.Child("volumeMounts").Index(i).Child("bindMountOptions"), "not supported")
	}
	for _, kind := range []probe.Kind{probe.Startup, probe.Readiness, probe.Liveness} {
		if spec := kind.Of(m.Container); spec != nil {
			path := m.Path.Child(strings.ToLower(string(kind)) + "Probe")
			r.If(spec.HTTPGet != nil && spec.HTTPGet.Protocol != nil, path.Child("httpGet", "protocol"), "not supported")
			r.If(spec.GRPC != nil && spec.GRPC.Mode != nil, path.Child("grpc", "mode"), "not supported")
		}
	}
}

// VolumeKind is the name of the field that gives a volume its source.
func VolumeKind(volume *v1.Volume) string {
	source := reflect.ValueOf(volume.VolumeSource)
	for declared, value := range source.Fields() {
		if !value.IsNil() {
			name, _, _ := strings.Cut(declared.Tag.Get("json"), ",")
			return name
		}
	}
	return "source"
}
