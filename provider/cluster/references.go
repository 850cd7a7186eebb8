package cluster

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// reference is a place in a pod that names a ConfigMap or a Secret.
type reference struct {
	kind mirrorKind
	// name points into the pod.
	name     *string
	optional bool
}

func (r reference) sameObject(other reference) bool {
	return r.kind == other.kind && *r.name == *other.name
}

type references []reference

// distinct returns one reference for each object, which is optional only if all references to the object are.
func (r references) distinct() (objects references) {
	for _, ref := range r {
		if i := slices.IndexFunc(objects, ref.sameObject); i < 0 {
			objects = append(objects, ref)
		} else if !ref.optional {
			objects[i].optional = false
		}
	}
	return objects
}

func (r *references) add(kind mirrorKind, name *string, optional *bool) {
	if *name != "" { // the API server lets an empty pull secret through
		*r = append(*r, reference{kind, name, ptr.Deref(optional, false)})
	}
}

func referencesOf(pod *v1.Pod) (found references) {
	for i := range pod.Spec.ImagePullSecrets {
		found.add(secretKind, &pod.Spec.ImagePullSecrets[i].Name, new(true))
	}
	found = append(found, volumeReferencesOf(pod)...)
	for _, container := range podspec.Containers(pod) {
		found = append(found, envReferencesOf(container.EnvFrom, container.Env)...)
	}
	return found
}

func volumeReferencesOf(pod *v1.Pod) (found references) {
	for _, volume := range pod.Spec.Volumes {
		switch {
		case volume.ConfigMap != nil:
			found.add(configMapKind, &volume.ConfigMap.Name, volume.ConfigMap.Optional)
		case volume.Secret != nil:
			found.add(secretKind, &volume.Secret.SecretName, volume.Secret.Optional)
		case volume.Projected != nil:
			for _, source := range volume.Projected.Sources {
				if from := source.ConfigMap; from != nil {
					found.add(configMapKind, &from.Name, from.Optional)
				}
				if from := source.Secret; from != nil {
					found.add(secretKind, &from.Name, from.Optional)
				}
			}
		}
	}
	return found
}

func envReferencesOf(envFrom []v1.EnvFromSource, env []v1.EnvVar) (found references) {
	for _, source := range envFrom {
		if from := source.ConfigMapRef; from != nil {
			found.add(configMapKind, &from.Name, from.Optional)
		}
		if from := source.SecretRef; from != nil {
			found.add(secretKind, &from.Name, from.Optional)
		}
	}
	for _, variable := range env {
		source := ptr.Deref(variable.ValueFrom, v1.EnvVarSource{})
		if from := source.ConfigMapKeyRef; from != nil {
			found.add(configMapKind, &from.Name, from.Optional)
		}
		if from := source.SecretKeyRef; from != nil {
			found.add(secretKind, &from.Name, from.Optional)
		}
	}
	return found
}

// pointAtMirrors replaces each name with its mirror's, in the pod that the references were found in.
func (r references) pointAtMirrors() {
	for _, ref := range r {
		*ref.name = mirrorName(*ref.name)
	}
}

// containersOf returns the init and main containers.
func containersOf(spec *v1.PodSpec) (all []*v1.Container) {
	for _, list := range [][]v1.Container{spec.InitContainers, spec.Containers} {
		for i := range list {
			all = append(all, &list[i])
		}
	}
	return all
}
