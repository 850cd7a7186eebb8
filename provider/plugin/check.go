package plugin

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

const (
	notInPlain = " would cross the network in plain HTTP: make VKUBELET_PLUGIN_URL https://, or set " + allowPlain
	notAdded   = "spec.ephemeralContainers: a plugin cannot add a container to a job"
)

// check adds to the table's refusals those that depend on a value, the dialect or a setting.
func (s *Settings) check(d Dialect, pod *v1.Pod) error {
	refused := podspec.PluginProvider().Refusals(pod)
	for i := range pod.Spec.Volumes {
		if volume := &pod.Spec.Volumes[i]; d == Plain && len(fileModes(volume)) > 1 {
			refused.AddNodeLocal(true, field.NewPath("spec", "volumes").Index(i).Child(podspec.VolumeKind(volume)),
				"its files differ in mode, but a plugin gives them all the volume's defaultMode")
		}
	}
	for _, m := range submitted(pod) {
		refused.Add(ptr.Deref(m.RestartPolicy, v1.ContainerRestartPolicyNever) != v1.ContainerRestartPolicyNever,
			m.Path.Child("restartPolicy"), "a plugin runs each container once, and has no sidecars")
		for i, variable := range m.Env {
			from := ptr.Deref(variable.ValueFrom, v1.EnvVarSource{})
			refused.Add(from.FieldRef != nil && strings.HasPrefix(from.FieldRef.FieldPath, "status.podIP"),
				m.Path.Child("env").Index(i).Child("valueFrom", "fieldRef"), "a plugin does not tell the pod's address")
		}
	}
	if d != Portable {
		for _, path := range d.ignored(pod) {
			refused.AddNodeLocal(true, path, "the "+string(d)+" plugin would ignore it")
		}
	}
	// A generated name differs from pod to pod without the UID.
	tooLong := len(pod.Name) > maxRemoteName || len(pod.Name) > maxReusableName && pod.GenerateName == ""
	refused.AddNodeLocal(d == Kubernetes && tooLong, field.NewPath("metadata", "name"),
		"the kubernetes plugin cuts the name and the UID to 63 characters, and would take one pod for another")
	if !s.carriesSecrets() {
		secrets, tokens := confidential(pod)
		for _, path := range secrets {
			refused.AddNodeLocal(true, path, "the Secret"+notInPlain)
		}
		for _, path := range tokens {
			refused.AddNodeLocal(true, path, "the service-account token"+notInPlain+", or give the pod automountServiceAccountToken: false")
		}
	}
	return refused.Err()
}

// CheckEphemeral implements provider.EphemeralChecker.
func (*plugin) CheckEphemeral(*v1.Pod, int) error {
	return &provider.Rejection{Reason: reasonUnsupported, Message: notAdded}
}

// submitted lists the containers that make up the job: all but the ephemeral ones.
func submitted(pod *v1.Pod) []podspec.Container {
	return podspec.Containers(pod)[:len(pod.Spec.InitContainers)+len(pod.Spec.Containers)]
}

// confidential returns the fields that put a Secret or a token into the request.
func confidential(pod *v1.Pod) (secrets, tokens []*field.Path) {
	for i, volume := range pod.Spec.Volumes {
		path := field.NewPath("spec", "volumes").Index(i)
		if volume.Secret != nil {
			secrets = append(secrets, path.Child("secret"))
		}
		for i, source := range ptr.Deref(volume.Projected, v1.ProjectedVolumeSource{}).Sources {
			switch path := path.Child("projected", "sources").Index(i); {
			case source.Secret != nil:
				secrets = append(secrets, path.Child("secret"))
			case source.ServiceAccountToken != nil:
				tokens = append(tokens, path.Child("serviceAccountToken"))
			}
		}
	}
	for _, m := range submitted(pod) {
		for i, from := range m.EnvFrom {
			if from.SecretRef != nil {
				secrets = append(secrets, m.Path.Child("envFrom").Index(i).Child("secretRef"))
			}
		}
		for i, variable := range m.Env {
			if variable.ValueFrom != nil && variable.ValueFrom.SecretKeyRef != nil {
				secrets = append(secrets, m.Path.Child("env").Index(i).Child("valueFrom", "secretKeyRef"))
			}
		}
	}
	return secrets, tokens
}
