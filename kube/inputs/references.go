package inputs

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Reference is one place where a pod names a Source.
type Reference struct {
	Source Source
	// Use is the place, for people: "volume data" or "variable LEVEL".
	Use string
	// Optional says that the source need not exist.
	Optional bool
	// Needed says that the pod's start reads it. That is not so for the variables of an
	// ephemeral container, or for a volume that no other container mounts.
	Needed bool
}

// References lists the ConfigMaps, Secrets and claims in a pod's volumes and variables.
func References(pod *v1.Pod) []Reference {
	var refs []Reference
	mounted := mountedVolumes(pod)
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		for _, ref := range volumeRefs(pod, volume) {
			refs = append(refs, Reference{Source: ref.source, Use: "volume " + volume.Name, Optional: ref.optional, Needed: mounted.Has(volume.Name)})
		}
	}
	for i, container := range podspec.Containers(pod) {
		needed := i < len(pod.Spec.InitContainers)+len(pod.Spec.Containers)
		for _, from := range container.EnvFrom {
			if ref, ok := wholeRef(pod.Namespace, from); ok {
				refs = append(refs, Reference{Source: ref.source, Use: "the envFrom of container " + container.Name, Optional: ref.optional, Needed: needed})
			}
		}
		for _, variable := range container.Env {
			if ref, ok := keyRef(pod.Namespace, variable.ValueFrom); ok {
				refs = append(refs, Reference{Source: ref.source, Use: "variable " + variable.Name, Optional: ref.optional, Needed: needed})
			}
		}
	}
	return refs
}

func volumeRefs(pod *v1.Pod, volume *v1.Volume) []sourceRef {
	if claim, ok := claimOf(pod, volume); ok {
		return []sourceRef{{source: claim}}
	}
	projected := asProjected(volume)
	if projected == nil {
		return nil
	}
	var refs []sourceRef
	for _, part := range projected.Sources {
		switch {
		case part.ConfigMap != nil:
			refs = append(refs, sourceRef{source: Source{ConfigMapKind, pod.Namespace, part.ConfigMap.Name}, optional: isTrue(part.ConfigMap.Optional)})
		case part.Secret != nil:
			refs = append(refs, sourceRef{source: Source{SecretKind, pod.Namespace, part.Secret.Name}, optional: isTrue(part.Secret.Optional)})
		}
	}
	return refs
}

// mountedVolumes names the volumes of the pod's init and main containers.
func mountedVolumes(pod *v1.Pod) sets.Set[string] {
	names := sets.New[string]()
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, mount := range container.VolumeMounts {
			names.Insert(mount.Name)
		}
	}
	return names
}
