package inputs

import (
	"cmp"
	"fmt"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// Check returns a *provider.Rejection if the pod takes an input that a Resolver
// cannot give it. A source with no known field set is one from a newer API.
//
// Ephemeral containers are left to Env, so that adding one cannot fail a running pod.
func Check(pod *v1.Pod) error {
	field := cmp.Or(
		firstOf("spec.initContainers", pod.Spec.InitContainers, checkContainer),
		firstOf("spec.containers", pod.Spec.Containers, checkContainer),
		firstOf("spec.volumes", pod.Spec.Volumes, checkVolume),
	)
	if field == "" {
		return nil
	}
	return &provider.Rejection{Reason: provider.ReasonUnsupportedField, Message: field + " is not supported on this node"}
}

// firstOf, like each check below, returns the path of the first unsupported field, or "".
func firstOf[T any](path string, items []T, check func(path string, item *T) string) string {
	for i := range items {
		if field := check(fmt.Sprintf("%s[%d]", path, i), &items[i]); field != "" {
			return field
		}
	}
	return ""
}

func ifSet[T any](path string, field *T) string {
	if field == nil {
		return ""
	}
	return path
}

func unknownSource(path string) string { return "the kind of source in " + path }

func checkContainer(path string, container *v1.Container) string {
	return cmp.Or(firstOf(path+".envFrom", container.EnvFrom, checkEnvFrom), firstOf(path+".env", container.Env, checkEnvVar))
}

func checkEnvFrom(path string, from *v1.EnvFromSource) string {
	if from.ConfigMapRef == nil && from.SecretRef == nil {
		return unknownSource(path)
	}
	return ""
}

func checkEnvVar(path string, variable *v1.EnvVar) string {
	from := variable.ValueFrom
	if from == nil || from.FieldRef != nil || from.ResourceFieldRef != nil || from.ConfigMapKeyRef != nil || from.SecretKeyRef != nil {
		return ""
	}
	return cmp.Or(ifSet(path+".valueFrom.fileKeyRef", from.FileKeyRef), unknownSource(path+".valueFrom"))
}

func checkVolume(path string, volume *v1.Volume) string {
	switch {
	case volume.ConfigMap != nil:
		path += ".configMap"
		return cmp.Or(ifSet(path+".defaultUser", volume.ConfigMap.DefaultUser), firstOf(path+".items", volume.ConfigMap.Items, checkKey))
	case volume.Secret != nil:
		path += ".secret"
		return cmp.Or(ifSet(path+".defaultUser", volume.Secret.DefaultUser), firstOf(path+".items", volume.Secret.Items, checkKey))
	case volume.DownwardAPI != nil:
		path += ".downwardAPI"
		return cmp.Or(ifSet(path+".defaultUser", volume.DownwardAPI.DefaultUser), firstOf(path+".items", volume.DownwardAPI.Items, checkDownwardFile))
	case volume.Projected != nil:
		path += ".projected"
		return cmp.Or(ifSet(path+".defaultUser", volume.Projected.DefaultUser), firstOf(path+".sources", volume.Projected.Sources, checkProjection))
	}
	return ""
}

func checkProjection(path string, part *v1.VolumeProjection) string {
	switch {
	case part.ConfigMap != nil:
		return firstOf(path+".configMap.items", part.ConfigMap.Items, checkKey)
	case part.Secret != nil:
		return firstOf(path+".secret.items", part.Secret.Items, checkKey)
	case part.DownwardAPI != nil:
		return firstOf(path+".downwardAPI.items", part.DownwardAPI.Items, checkDownwardFile)
	case part.ServiceAccountToken != nil:
		return ifSet(path+".serviceAccountToken.user", part.ServiceAccountToken.User)
	}
	return cmp.Or(
		ifSet(path+".clusterTrustBundle", part.ClusterTrustBundle),
		ifSet(path+".podCertificate", part.PodCertificate),
		unknownSource(path),
	)
}

func checkKey(path string, item *v1.KeyToPath) string { return ifSet(path+".user", item.User) }

func checkDownwardFile(path string, item *v1.DownwardAPIVolumeFile) string {
	if item.FieldRef == nil && item.ResourceFieldRef == nil {
		return unknownSource(path)
	}
	return ifSet(path+".user", item.User)
}
