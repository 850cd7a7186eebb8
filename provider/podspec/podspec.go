// Package podspec answers questions about a pod's spec, and helps a provider to
// refuse the fields that it cannot honour.
package podspec

import (
	"cmp"
	"reflect"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// Container is one of a pod's, with the path of its field.
type Container struct {
	*v1.Container
	Path *field.Path
}

// Containers lists a pod's init, main and ephemeral containers, in that order.
func Containers(pod *v1.Pod) []Container {
	spec, path := &pod.Spec, field.NewPath("spec")
	all := make([]Container, 0, len(spec.InitContainers)+len(spec.Containers)+len(spec.EphemeralContainers))
	for i := range spec.InitContainers {
		all = append(all, Container{&spec.InitContainers[i], path.Child("initContainers").Index(i)})
	}
	for i := range spec.Containers {
		all = append(all, Container{&spec.Containers[i], path.Child("containers").Index(i)})
	}
	for i := range spec.EphemeralContainers {
		common := (*v1.Container)(&spec.EphemeralContainers[i].EphemeralContainerCommon)
		all = append(all, Container{common, path.Child("ephemeralContainers").Index(i)})
	}
	return all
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

// IsSidecar reports whether an init container runs beside the pod's containers.
func IsSidecar(init *v1.Container) bool {
	return init.RestartPolicy != nil && *init.RestartPolicy == v1.ContainerRestartPolicyAlways
}

// HasFiles reports whether the volume's content comes from provider.Inputs.Files.
func HasFiles(volume *v1.Volume) bool {
	return volume.ConfigMap != nil || volume.Secret != nil || volume.DownwardAPI != nil || volume.Projected != nil
}

// Hostname is the pod's short host name, cut to the length of a DNS label as the kubelet cuts it.
func Hostname(pod *v1.Pod) string {
	name := cmp.Or(ptr.Deref(pod.Spec.HostnameOverride, ""), pod.Spec.Hostname, pod.Name)
	return strings.TrimRight(name[:min(len(name), validation.DNS1123LabelMaxLength)], "-.")
}

// CriticalPriority is that of system-cluster-critical, the lower of the two system classes.
const CriticalPriority = 2_000_000_000

// IsCritical reports whether the node needs the pod more than it needs relief:
// such a pod is admitted under pressure, never evicted, and stopped last.
func IsCritical(pod *v1.Pod) bool {
	return pod.Spec.Priority != nil && *pod.Spec.Priority >= CriticalPriority
}

// Volume returns the pod's volume of this name. If there is none, the result has no source.
func Volume(pod *v1.Pod, name string) *v1.Volume {
	for i := range pod.Spec.Volumes {
		if pod.Spec.Volumes[i].Name == name {
			return &pod.Spec.Volumes[i]
		}
	}
	return &v1.Volume{Name: name}
}
