package inputs

import (
	"errors"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func TestCheck(t *testing.T) {
	volume := func(source v1.VolumeSource) v1.PodSpec {
		return v1.PodSpec{Volumes: []v1.Volume{{VolumeSource: tokenVolume("", 600)}, {VolumeSource: source}}}
	}
	projection := func(part v1.VolumeProjection) v1.PodSpec {
		return volume(v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{part}}})
	}
	fromFile := withEnv(secretVar("s", "k", false), v1.EnvVar{ValueFrom: &v1.EnvVarSource{FileKeyRef: &v1.FileKeySelector{}}})
	for field, spec := range map[string]v1.PodSpec{
		"spec.initContainers[0].env[1].valueFrom.fileKeyRef":         {InitContainers: []v1.Container{fromFile}},
		"the kind of source in spec.containers[0].envFrom[0]":        {Containers: []v1.Container{{EnvFrom: []v1.EnvFromSource{{}}}}},
		"spec.volumes[1].projected.sources[0].clusterTrustBundle":    projection(v1.VolumeProjection{ClusterTrustBundle: &v1.ClusterTrustBundleProjection{}}),
		"spec.volumes[1].projected.sources[0].podCertificate":        projection(v1.VolumeProjection{PodCertificate: &v1.PodCertificateProjection{}}),
		"the kind of source in spec.volumes[1].projected.sources[0]": projection(v1.VolumeProjection{}),
		"spec.volumes[1].secret.items[0].user":                       volume(secretVolume("s", false, v1.KeyToPath{User: new(int64(1))})),
		"spec.volumes[1].configMap.defaultUser":                      volume(v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{DefaultUser: new(int64(1))}}),
	} {
		rejection, _ := errors.AsType[*provider.Rejection](Check(&v1.Pod{Spec: spec}))
		equal(t, &provider.Rejection{Reason: "UnsupportedField", Message: field + " is not supported on this node"}, rejection)
	}

	supported := volume(secretVolume("s", false, v1.KeyToPath{Key: "k"}))
	supported.Containers = []v1.Container{withEnv(v1.EnvVar{Name: "A"}, secretVar("s", "k", false))}
	equal(t, nil, Check(&v1.Pod{Spec: supported}))
}
