package cluster

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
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

func referencesOf(spec *v1.PodSpec) references {
	var found references
	for i := range spec.ImagePullSecrets {
		found.add(secretKind, &spec.ImagePullSecrets[i].Name, new(true))
	}
	found = append(found, volumeReferencesOf(spec)...)
	for _, container := range containersOf(spec) {
		found.addContainer(container)
	}
	for i := range spec.EphemeralContainers {
		found.addContainer(asContainer(&spec.EphemeralContainers[i]))
	}
	return found
}

func volumeReferencesOf(spec *v1.PodSpec) references {
	var found references
	for i := range spec.Volumes {
		found.addVolume(&spec.Volumes[i])
	}
	return found
}

func (r *references) addVolume(volume *v1.Volume) {
	switch {
	case volume.ConfigMap != nil:
		r.add(configMapKind, &volume.ConfigMap.Name, volume.ConfigMap.Optional)
	case volume.Secret != nil:
		r.add(secretKind, &volume.Secret.SecretName, volume.Secret.Optional)
	case volume.Projected != nil:
		for _, source := range volume.Projected.Sources {
			if from := source.ConfigMap; from != nil {
				r.add(configMapKind, &from.Name, from.Optional)
			}
			if from := source.Secret; from != nil {
				r.add(secretKind, &from.Name, from.Optional)
			}
		}
	}
}

func (r *references) addContainer(container *v1.Container) {
	for _, source := range container.EnvFrom {
		if from := source.ConfigMapRef; from != nil {
			r.add(configMapKind, &from.Name, from.Optional)
		}
		if from := source.SecretRef; from != nil {
			r.add(secretKind, &from.Name, from.Optional)
		}
	}
	for _, variable := range container.Env {
		if variable.ValueFrom == nil {
			continue
		}
		if from := variable.ValueFrom.ConfigMapKeyRef; from != nil {
			r.add(configMapKind, &from.Name, from.Optional)
		}
		if from := variable.ValueFrom.SecretKeyRef; from != nil {
			r.add(secretKind, &from.Name, from.Optional)
		}
	}
}

// pointAtMirrors modifies the pod that the references were found in.
func (r references) pointAtMirrors() {
	for _, ref := range r {
		*ref.name = mirrorName(*ref.name)
	}
}

// containersOf returns the init and main containers.
func containersOf(spec *v1.PodSpec) []*v1.Container {
	var all []*v1.Container
	for _, list := range [][]v1.Container{spec.InitContainers, spec.Containers} {
		for i := range list {
			all = append(all, &list[i])
		}
	}
	return all
}
