package cluster

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"path"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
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

// setHomeEnv makes the variables describe the home pod and the home API server, and adds
// links, which are those for exported Services. The container must still name its ConfigMaps and Secrets as at home.
func setHomeEnv(ctx context.Context, container *v1.Container, home *v1.Pod, in provider.Inputs, links []v1.EnvVar) error {
	for i, variable := range container.Env {
		if variable.ValueFrom == nil || variable.ValueFrom.FieldRef == nil || strings.HasPrefix(variable.ValueFrom.FieldRef.FieldPath, "status.") {
			continue
		}
		value, err := in.Field(variable.ValueFrom.FieldRef.FieldPath)
		if err != nil {
			return err
		}
		container.Env[i] = v1.EnvVar{Name: variable.Name, Value: strings.ReplaceAll(value, "$", "$$")}
	}
	services, err := in.ServiceEnv()
	if err != nil {
		return err
	}
	defaults := slices.Concat(links, apiServerEnv(services))
	if hasDottedHostname(home) {
		defaults = append(defaults, v1.EnvVar{Name: "HOSTNAME", Value: podspec.Hostname(home)})
	}
	// At home envFrom would replace a default, but here the default is in env, which wins.
	imported, err := envFromNames(ctx, container, in)
	if err != nil {
		return err
	}
	defaults = slices.DeleteFunc(defaults, func(variable v1.EnvVar) bool { return imported.Has(variable.Name) })
	// The defaults come first, so that the container's own variables can refer to them and override them.
	container.Env = slices.Concat(defaults, container.Env)
	return nil
}

// envFromNames returns the variables that the container's envFrom sets.
func envFromNames(ctx context.Context, container *v1.Container, in provider.Inputs) (sets.Set[string], error) {
	names := sets.New[string]()
	for i, from := range container.EnvFrom {
		for _, ref := range envReferencesOf(container.EnvFrom[i:i+1], nil) {
			object, err := readHomeObject(ctx, in, ref.kind, *ref.name)
			if err != nil {
				return nil, err
			} else if object == nil {
				continue
			}
			keys := maps.Keys(object.binary)
			if ref.kind == configMapKind {
				keys = maps.Keys(object.text) // its binary data sets no variables
			}
			for key := range keys {
				names.Insert(from.Prefix + key)
			}
		}
	}
	return names, nil
}

// apiServerEnv overrides every KUBERNETES_* variable that the remote kubelet sets. That includes
// the ones for port 443, which the remote cluster's kubernetes Service always has.
func apiServerEnv(services []provider.EnvVar) []v1.EnvVar {
	home := map[string]string{}
	for _, variable := range services {
		home[variable.Name] = variable.Value
	}
	host, port := home["KUBERNETES_SERVICE_HOST"], home["KUBERNETES_SERVICE_PORT"]
	address := "tcp://" + net.JoinHostPort(host, port)
	vars := []v1.EnvVar{
		{Name: "KUBERNETES_SERVICE_HOST", Value: host},
		{Name: "KUBERNETES_SERVICE_PORT", Value: port},
		{Name: "KUBERNETES_SERVICE_PORT_HTTPS", Value: port},
		{Name: "KUBERNETES_PORT", Value: address},
	}
	for _, number := range slices.Compact([]string{"443", cmp.Or(port, "443")}) {
		link := "KUBERNETES_PORT_" + number + "_TCP"
		vars = append(vars, v1.EnvVar{Name: link, Value: address}, v1.EnvVar{Name: link + "_PROTO", Value: "tcp"},
			v1.EnvVar{Name: link + "_PORT", Value: port}, v1.EnvVar{Name: link + "_ADDR", Value: host})
	}
	return vars
}

// Tokens and downward API fields must have the home cluster's values, so their files are
// copied into a Secret of the pod's own. A projected volume's ConfigMaps and Secrets come from
// their mirrors, so that keys can be added and removed. The remote kubelet resolves resourceFieldRef.

func filesSecretName(pod *v1.Pod) string {
	return remoteapi.HashedName(pod.Name+"-files", "files", string(pod.UID))
}

func fileKey(volume, file string) string {
	return remoteapi.HashedName(volume+"-"+file, volume, path.Clean(file))
}

// projectionOf returns a downward API volume as a projected one. It is nil for other kinds.
func projectionOf(volume *v1.Volume) *v1.ProjectedVolumeSource {
	if downward := volume.DownwardAPI; downward != nil {
		return &v1.ProjectedVolumeSource{
			DefaultMode: downward.DefaultMode,
			Sources:     []v1.VolumeProjection{{DownwardAPI: &v1.DownwardAPIProjection{Items: downward.Items}}},
		}
	}
	return volume.Projected
}

// splitSource returns the files of a source that come from home, and the rest of it, if there is any.
func splitSource(volume string, source v1.VolumeProjection, tokenMode *int32) (fromHome []v1.KeyToPath, rest *v1.VolumeProjection) {
	switch {
	case source.ServiceAccountToken != nil:
		file := source.ServiceAccountToken.Path
		return []v1.KeyToPath{{Key: fileKey(volume, file), Path: file, Mode: tokenMode}}, nil
	case source.DownwardAPI == nil:
		return nil, &source
	}
	var resources []v1.DownwardAPIVolumeFile
	for _, item := range source.DownwardAPI.Items {
		if item.FieldRef == nil {
			resources = append(resources, item)
		} else {
			fromHome = append(fromHome, v1.KeyToPath{Key: fileKey(volume, item.Path), Path: item.Path, Mode: item.Mode})
		}
	}
	if len(resources) > 0 {
		rest = &v1.VolumeProjection{DownwardAPI: &v1.DownwardAPIProjection{Items: resources}}
	}
	return fromHome, rest
}

// tokenMode imitates the kubelet, which lets a pod read its token whatever the volume's
// mode. It is nil where that mode applies.
func tokenMode(spec *v1.PodSpec) *int32 {
	security := ptr.Deref(spec.SecurityContext, v1.PodSecurityContext{})
	users := sets.New[int64]()
	const unknown = -1
	for _, container := range slices.Concat(spec.InitContainers, spec.Containers) {
		own := ptr.Deref(container.SecurityContext, v1.SecurityContext{}).RunAsUser
		users.Insert(ptr.Deref(cmp.Or(own, security.RunAsUser), unknown))
	}
	switch oneUser := users.Len() == 1 && !users.Has(unknown); {
	case security.FSGroup != nil, oneUser && users.Has(0):
		return new(int32(0o600)) // the kubelet adds read access for the fsGroup
	case oneUser:
		return new(int32(0o644)) // a Secret's file stays root's, and the pod has no other user to keep out
	}
	return nil
}

// pointAtFilesSecret makes the named Secret the source of the volume's tokens and pod fields.
func pointAtFilesSecret(volume *v1.Volume, secret string, tokenMode *int32) {
	projection := projectionOf(volume)
	if projection == nil {
		return
	}
	remote := &v1.ProjectedVolumeSource{DefaultMode: projection.DefaultMode}
	for _, source := range projection.Sources {
		fromHome, rest := splitSource(volume.Name, source, tokenMode)
		if len(fromHome) > 0 {
			remote.Sources = append(remote.Sources, v1.VolumeProjection{
				Secret: &v1.SecretProjection{LocalObjectReference: v1.LocalObjectReference{Name: secret}, Items: fromHome},
			})
		}
		if rest != nil {
			remote.Sources = append(remote.Sources, *rest)
		}
	}
	volume.VolumeSource = v1.VolumeSource{Projected: remote}
}

// homeFiles returns the data of the pod's own Secret, which is empty if it needs none.
func homeFiles(ctx context.Context, pod *v1.Pod, in provider.Inputs) (map[string][]byte, error) {
	data := map[string][]byte{}
	for i := range pod.Spec.Volumes {
		name, projection := pod.Spec.Volumes[i].Name, projectionOf(&pod.Spec.Volumes[i])
		if projection == nil {
			continue
		}
		sources := slices.DeleteFunc(slices.Clone(projection.Sources), func(source v1.VolumeProjection) bool {
			fromHome, _ := splitSource(name, source, nil)
			return len(fromHome) == 0
		})
		if len(sources) == 0 {
			continue
		}
		files, err := in.Files(ctx, &v1.Volume{Name: name, VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: sources}}})
		if err != nil {
			return nil, fmt.Errorf("volume %q: %w", name, err)
		}
		for _, file := range files {
			data[fileKey(name, file.Path)] = file.Data
		}
	}
	return data, nil
}
