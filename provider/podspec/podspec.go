// Package podspec answers questions about a pod's spec, and refuses the fields that a provider does not honour.
//
// A pod behaves as under the kubelet, or it is refused with a message that names the field.
// One table in this package has a row for every field of the spec. A provider lists what it
// honours with [Supports], and [Support.Check] refuses the rest. What depends on a field's
// value, on a setting or on the host, the provider adds to the pod's [Refusals] itself.
package podspec

import (
	"cmp"
	"reflect"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

// Container is a container of a pod, with the path of its field.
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
			return jsonName(declared)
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

// IsCritical reports whether the pod is static, or has the priority of a system class.
// Such a pod is admitted under pressure, never evicted, and stopped last.
func IsCritical(pod *v1.Pod) bool {
	return IsStatic(pod) || pod.Spec.Priority != nil && *pod.Spec.Priority >= CriticalPriority
}

// The kubelet's annotations on a static pod and its mirror pod.
const (
	// SourceAnnotation has the value SourceFile.
	SourceAnnotation = "kubernetes.io/config.source"
	SourceFile       = "file"
	// HashAnnotation holds the static pod's UID.
	HashAnnotation = "kubernetes.io/config.hash"
	// SeenAnnotation says when the file was first read.
	SeenAnnotation = "kubernetes.io/config.seen"
)

// StaticUIDLength is that of a static pod's UID, which is a hash in hexadecimal. The API server's are longer.
const StaticUIDLength = 32

// IsStatic reports whether the pod comes from a file on the node. Whoever may edit a pod
// on the API server can give it the annotation, but not such a UID.
func IsStatic(pod *v1.Pod) bool {
	return pod.Annotations[SourceAnnotation] == SourceFile && len(pod.UID) == StaticUIDLength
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

// Expand replaces each $(NAME) that lookup knows, and each $$ with $. All else
// stays as it is, and values are not expanded again.
func Expand(text string, lookup func(name string) (string, bool)) string {
	var out strings.Builder
	// Knowing the last bracket spares a search for it at every unclosed "$(".
	tail := len(text) - strings.LastIndexByte(text, ')')
	for {
		before, after, found := strings.Cut(text, "$")
		out.WriteString(before)
		switch {
		case !found:
			return out.String()
		case strings.HasPrefix(after, "(") && len(after) > tail:
			var name string
			name, text, _ = strings.Cut(after[1:], ")")
			value, known := lookup(name)
			if !known {
				value = "$(" + name + ")"
			}
			out.WriteString(value)
		default:
			out.WriteByte('$')
			text = strings.TrimPrefix(after, "$")
		}
	}
}
