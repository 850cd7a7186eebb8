package plugin

import (
	"context"
	"fmt"
	"slices"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// translate returns a copy of the pod in the form that plugins understand.
func translate(pod *v1.Pod) *v1.Pod {
	pod = pod.DeepCopy()
	pod.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}
	pod.ManagedFields, pod.Status, pod.Spec.EphemeralContainers = nil, v1.PodStatus{}, nil
	delete(pod.Annotations, v1.LastAppliedConfigAnnotation)
	// The first exit is taken as final, so the backend must not restart anything.
	pod.Spec.RestartPolicy = v1.RestartPolicyNever

	// Most plugins ignore items, so such a volume gets an object of its own, keyed by path.
	for i := range pod.Spec.Volumes {
		switch v := &pod.Spec.Volumes[i]; {
		case v.ConfigMap != nil && len(v.ConfigMap.Items) > 0:
			v.ConfigMap.Name, v.ConfigMap.Items = v.ConfigMap.Name+"-items-"+v.Name, nil
		case v.Secret != nil && len(v.Secret.Items) > 0:
			v.Secret.SecretName, v.Secret.Items = v.Secret.SecretName+"-items-"+v.Name, nil
		case v.DownwardAPI != nil:
			v.VolumeSource = v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
				DefaultMode: v.DownwardAPI.DefaultMode,
				Sources:     []v1.VolumeProjection{{DownwardAPI: &v1.DownwardAPIProjection{Items: v.DownwardAPI.Items}}},
			}}
		}
	}
	return pod
}

// outline is the pod as /status, /delete and the state directory get it.
func outline(pod *v1.Pod) *v1.Pod {
	pod = translate(pod)
	for _, m := range submitted(pod) {
		m.Env, m.EnvFrom = nil, nil
	}
	return pod
}

// resolve builds the request for /create, or says what the pod is waiting for.
func resolve(ctx context.Context, pod *v1.Pod, in provider.Inputs) (*createRequest, *obstacle) {
	request := &createRequest{Pod: translate(pod)}
	content := map[string][]provider.File{}
	for _, m := range submitted(request.Pod) {
		files := containerFiles{Name: m.Name, ConfigMaps: []configMap{}, Projected: []configMap{}, Secrets: []secret{}, EmptyDirs: []string{}}
		for i := range pod.Spec.Volumes {
			volume := &pod.Spec.Volumes[i]
			mounted := slices.ContainsFunc(m.VolumeMounts, func(mount v1.VolumeMount) bool { return mount.Name == volume.Name })
			if !mounted || !provider.HasFiles(volume) {
				continue
			}
			if _, read := content[volume.Name]; !read {
				var err error
				if content[volume.Name], err = in.Files(ctx, volume); err != nil {
					return nil, &obstacle{reason: reasonCreating, event: "FailedMount",
						message: fmt.Sprintf("MountVolume.SetUp failed for volume %q : %v", volume.Name, err)}
				}
				request.secrets = append(request.secrets, secretFiles(volume, content[volume.Name])...)
			}
			files.add(pod.Namespace, &request.Pod.Spec.Volumes[i], content[volume.Name])
		}
		request.Containers = append(request.Containers, files)

		env, err := in.Env(ctx, m.Container, provider.EnvFacts{})
		if err != nil {
			return nil, &obstacle{reason: "CreateContainerConfigError", event: "Failed", message: err.Error()}
		}
		request.secrets = append(request.secrets, secretVariables(m.Container, env.Vars)...)
		m.Command, m.Args, m.VolumeMounts, m.Env, m.EnvFrom = env.Command, env.Args, env.VolumeMounts, nil, nil
		for _, variable := range env.Vars {
			if !utf8.ValidString(variable.Value) {
				return nil, &obstacle{reason: "CreateContainerConfigError", event: "Failed",
					message: fmt.Sprintf("variable %q is not UTF-8, which the plugin protocol cannot carry", variable.Name)}
			}
			m.Env = append(m.Env, v1.EnvVar{Name: variable.Name, Value: variable.Value})
		}
	}
	return request, nil
}

// add files a translated volume's content under the name that plugins look for.
func (c *containerFiles) add(namespace string, volume *v1.Volume, files []provider.File) {
	switch {
	case volume.Secret != nil:
		object := secret{Metadata: metav1.ObjectMeta{Namespace: namespace, Name: volume.Secret.SecretName}, Data: map[string][]byte{}}
		for _, file := range files {
			object.Data[file.Path] = append([]byte{}, file.Data...)
		}
		if !slices.ContainsFunc(c.Secrets, func(s secret) bool { return s.Metadata.Name == object.Metadata.Name }) {
			c.Secrets = append(c.Secrets, object)
		}
	case volume.ConfigMap != nil:
		if !slices.ContainsFunc(c.ConfigMaps, func(m configMap) bool { return m.Metadata.Name == volume.ConfigMap.Name }) {
			c.ConfigMaps = append(c.ConfigMaps, newConfigMap(namespace, volume.ConfigMap.Name, files))
		}
	default:
		c.Projected = append(c.Projected, newConfigMap(namespace, volume.Name, files))
	}
}

func newConfigMap(namespace, name string, files []provider.File) configMap {
	object := configMap{Metadata: metav1.ObjectMeta{Namespace: namespace, Name: name}, Data: map[string]string{}, BinaryData: map[string][]byte{}}
	for _, file := range files {
		if utf8.Valid(file.Data) {
			object.Data[file.Path] = string(file.Data)
		} else {
			object.BinaryData[file.Path] = file.Data
		}
	}
	return object
}
