package plugin

import (
	"context"
	"fmt"
	"slices"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// translate returns a copy of the pod in the form that plugins understand.
func (d Dialect) translate(pod *v1.Pod) *v1.Pod {
	pod = pod.DeepCopy()
	pod.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}
	pod.ManagedFields, pod.Status, pod.Spec.EphemeralContainers = nil, v1.PodStatus{}, nil
	delete(pod.Annotations, v1.LastAppliedConfigAnnotation)
	// The first exit is taken as final, so the backend must not restart anything.
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	if d == Plain {
		for i := range pod.Spec.Volumes {
			keepWhole(&pod.Spec.Volumes[i])
		}
	}
	return pod
}

// outline is the pod as /status, /delete and the state directory get it. The Kubernetes plugin
// deletes the objects that its volumes name, so these are the request's, unless that is nil.
func (d Dialect) outline(pod *v1.Pod, request *createRequest) *v1.Pod {
	pod = d.translate(pod)
	for _, c := range submitted(pod) {
		c.Env, c.EnvFrom = nil, nil
	}
	if d == Plain {
		return pod
	}
	l := newVolumeLayout(d, pod)
	if request == nil {
		pod.Spec.Volumes = l.expected()
		return pod
	}
	for _, volume := range request.Pod.Spec.Volumes {
		// The others may hold a subPath, and that a Secret's value.
		if podspec.HasFiles(&volume) {
			l.add(volume)
		}
	}
	pod.Spec.Volumes = l.volumes
	return pod
}

// resolve builds the request for /create. Its error is a *waitingReason, which the pod
// waits for, or a *provider.Rejection.
func (d Dialect) resolve(ctx context.Context, source *v1.Pod, in provider.Inputs) (*createRequest, error) {
	pod := d.translate(source)
	request := &createRequest{Pod: pod}
	content, err := request.readFiles(ctx, source, in)
	if err != nil {
		return nil, err
	}
	var refused podspec.Refusals
	for _, c := range submitted(pod) {
		if err := resolveEnv(ctx, c.Container, in); err != nil {
			return nil, &waitingReason{reason: "CreateContainerConfigError", eventReason: "Failed", message: err.Error()}
		}
		d.protectValues(c, &refused)
		files := containerFiles{Name: c.Name, ConfigMaps: []configMap{}, Projected: []configMap{}, Secrets: []secret{}, EmptyDirs: []string{}}
		for _, mount := range c.VolumeMounts {
			if volume := podspec.Volume(pod, mount.Name); d == Plain && podspec.HasFiles(volume) {
				files.add(pod.Namespace, volume, volume, content[volume.Name])
			}
		}
		request.Containers = append(request.Containers, files)
	}

	if d != Plain {
		newVolumeLayout(d, pod).apply(content, request.Containers, &refused)
	}
	if d.mayBe(Slurm) {
		d.sizeJob(pod)
	}
	if d.mayBe(Kubernetes) {
		inheritUser(pod)
		coverTokenDir(pod)
	}
	if d == Kubernetes {
		// The remote cluster has priority classes of its own.
		pod.Spec.PriorityClassName, pod.Spec.Priority, pod.Spec.PreemptionPolicy = "", nil, nil
	}
	return request, refused.Err()
}

// readFiles returns the content of each volume, by its name.
func (r *createRequest) readFiles(ctx context.Context, pod *v1.Pod, in provider.Inputs) (map[string][]provider.File, error) {
	content := map[string][]provider.File{}
	for _, volume := range mountedFiles(pod) {
		files, err := in.Files(ctx, volume)
		if err != nil {
			return nil, &waitingReason{reason: reasonCreating, eventReason: "FailedMount",
				message: fmt.Sprintf("MountVolume.SetUp failed for volume %q : %v", volume.Name, err)}
		}
		content[volume.Name] = files
		r.token = r.token.orShorter(volume, files)
	}
	return content, nil
}

// mountedFiles lists the volumes that have files and that a container mounts.
func mountedFiles(pod *v1.Pod) (list []*v1.Volume) {
	for _, c := range submitted(pod) {
		for _, mount := range c.VolumeMounts {
			if volume := podspec.Volume(pod, mount.Name); podspec.HasFiles(volume) && !slices.Contains(list, volume) {
				list = append(list, volume)
			}
		}
	}
	return list
}

// resolveEnv replaces the container's references with their values.
func resolveEnv(ctx context.Context, c *v1.Container, in provider.Inputs) error {
	env, err := in.Env(ctx, c, provider.EnvFacts{})
	if err != nil {
		return err
	}
	c.Command, c.Args, c.VolumeMounts = env.Command, env.Args, env.VolumeMounts
	c.Env, c.EnvFrom = nil, nil
	for _, variable := range env.Vars {
		if !utf8.ValidString(variable.Value) {
			return fmt.Errorf("variable %q is not UTF-8, which the plugin protocol cannot carry", variable.Name)
		}
		c.Env = append(c.Env, v1.EnvVar{Name: variable.Name, Value: variable.Value})
	}
	return nil
}
