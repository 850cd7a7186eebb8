package static

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// references refuses what would be read from the API server. A static pod must start without
// one, and the node may not read what only such a pod names.
func (v *validator) references(path *field.Path) {
	spec := &v.pod.Spec
	v.noReference(spec.ServiceAccountName != "", path.Child("serviceAccountName"))
	v.noReference(spec.DeprecatedServiceAccount != "", path.Child("serviceAccount"))
	v.noReference(len(spec.ImagePullSecrets) > 0, path.Child("imagePullSecrets"))
	v.noReference(len(spec.ResourceClaims) > 0, path.Child("resourceClaims"))
	for _, c := range podspec.Containers(v.pod) {
		v.noReference(len(c.EnvFrom) > 0, c.Path.Child("envFrom"))
		for i, variable := range c.Env {
			if from := variable.ValueFrom; from != nil {
				path := c.Path.Child("env").Index(i).Child("valueFrom")
				v.noReference(from.ConfigMapKeyRef != nil, path.Child("configMapKeyRef"))
				v.noReference(from.SecretKeyRef != nil, path.Child("secretKeyRef"))
			}
		}
	}
	for i := range spec.Volumes {
		v.volumeReferences(&spec.Volumes[i], path.Child("volumes").Index(i))
	}
}

func (v *validator) volumeReferences(volume *v1.Volume, path *field.Path) {
	kind := podspec.VolumeKind(volume)
	fromAPI := []string{"configMap", "secret", "persistentVolumeClaim", "ephemeral", "csi", "glusterfs", "azureFile"}
	v.noReference(slices.Contains(fromAPI, kind), path.Child(kind))
	if volume.Projected == nil {
		return
	}
	for i, part := range volume.Projected.Sources {
		path := path.Child("projected", "sources").Index(i)
		v.noReference(part.ConfigMap != nil, path.Child("configMap"))
		v.noReference(part.Secret != nil, path.Child("secret"))
		v.noReference(part.ServiceAccountToken != nil, path.Child("serviceAccountToken"))
		v.noReference(part.ClusterTrustBundle != nil, path.Child("clusterTrustBundle"))
		v.noReference(part.PodCertificate != nil, path.Child("podCertificate"))
		v.require(part != v1.VolumeProjection{}, path.Child("downwardAPI"))
	}
}

func (v *validator) noReference(isSet bool, path *field.Path) {
	v.forbid(isSet, path, "a static pod may not refer to API objects")
}
