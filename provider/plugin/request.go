package plugin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/utils/ptr"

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

// The Kubernetes plugin adds the pod's UID to each name, and cuts the result to 63
// characters. Enough of the UID must be left to tell two pods' objects apart.
const (
	maxRemoteName   = 63
	maxReusableName = 58
	maxOwnName      = 50
	maxStem         = 15
)

// copyOf is the annotation of an object that holds keys of the pod's ConfigMap or Secret under another name.
const copyOf = "virtual-kubelet.io/copy-of"

// derivedName is a DNS label that begins like stem, differs for each key, and leaves room for a UID.
func derivedName(stem string, key ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q%q", stem, key))
	return fmt.Sprintf("%s-%x", stem[:min(len(stem), maxStem)], sum[:5])
}

// objectName is that of a volume's ConfigMap or Secret, or else the volume's own.
func objectName(volume *v1.Volume) string {
	switch {
	case volume.ConfigMap != nil:
		return volume.ConfigMap.Name
	case volume.Secret != nil:
		return volume.Secret.SecretName
	}
	return volume.Name
}

// showsKeys reports whether a volume's files are the keys of one object.
func showsKeys(v *v1.Volume) bool {
	return v.ConfigMap != nil && len(v.ConfigMap.Items) == 0 || v.Secret != nil && len(v.Secret.Items) == 0
}

// keepWhole rewrites a volume for Plain, which gets all its files in one object, keyed by path.
func keepWhole(v *v1.Volume) {
	modes := fileModes(v)
	switch {
	case v.ConfigMap != nil && len(v.ConfigMap.Items) > 0:
		v.ConfigMap.Name, v.ConfigMap.Items, v.ConfigMap.DefaultMode = v.ConfigMap.Name+"-items-"+v.Name, nil, &modes[0]
	case v.Secret != nil && len(v.Secret.Items) > 0:
		v.Secret.SecretName, v.Secret.Items, v.Secret.DefaultMode = v.Secret.SecretName+"-items-"+v.Name, nil, &modes[0]
	case v.DownwardAPI != nil:
		v.VolumeSource = v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
			DefaultMode: &modes[0],
			Sources:     []v1.VolumeProjection{{DownwardAPI: &v1.DownwardAPIProjection{Items: v.DownwardAPI.Items}}},
		}}
	case v.Projected != nil:
		v.Projected.DefaultMode = &modes[0]
	}
}

// fileModes returns the distinct modes that a volume's files can have: at least one.
func fileModes(volume *v1.Volume) []int32 {
	var usual *int32
	var sources []v1.VolumeProjection
	switch {
	case volume.ConfigMap != nil:
		usual = volume.ConfigMap.DefaultMode
		sources = append(sources, v1.VolumeProjection{ConfigMap: &v1.ConfigMapProjection{Items: volume.ConfigMap.Items}})
	case volume.Secret != nil:
		usual = volume.Secret.DefaultMode
		sources = append(sources, v1.VolumeProjection{Secret: &v1.SecretProjection{Items: volume.Secret.Items}})
	case volume.DownwardAPI != nil:
		usual = volume.DownwardAPI.DefaultMode
		sources = append(sources, v1.VolumeProjection{DownwardAPI: &v1.DownwardAPIProjection{Items: volume.DownwardAPI.Items}})
	case volume.Projected != nil:
		usual = volume.Projected.DefaultMode
		sources = volume.Projected.Sources
	}
	// A nil entry stands for files that have the volume's default mode.
	var own []*int32
	for _, source := range sources {
		keys := slices.Concat(ptr.Deref(source.ConfigMap, v1.ConfigMapProjection{}).Items, ptr.Deref(source.Secret, v1.SecretProjection{}).Items)
		for _, item := range keys {
			own = append(own, item.Mode)
		}
		for _, item := range ptr.Deref(source.DownwardAPI, v1.DownwardAPIProjection{}).Items {
			own = append(own, item.Mode)
		}
		if len(keys) == 0 && source.DownwardAPI == nil {
			own = append(own, nil)
		}
	}
	if len(own) == 0 {
		own = append(own, nil)
	}
	modes := make([]int32, len(own))
	for i, mode := range own {
		modes[i] = *cmp.Or(mode, usual, new(v1.ProjectedVolumeSourceDefaultMode))
	}
	slices.Sort(modes)
	return slices.Compact(modes)
}

// add adds a ConfigMap or Secret with the files, under the name that the volume refers to.
// volume is the one that is sent, and source the pod's own from which it was made.
func (c *containerFiles) add(namespace string, source, volume *v1.Volume, files []provider.File) {
	// The Kubernetes plugin fails on an object that has no UID.
	meta := metav1.ObjectMeta{Namespace: namespace, Name: objectName(volume), UID: uuid.NewUUID()}
	if original := objectName(source); showsKeys(source) && original != meta.Name {
		meta.Annotations = map[string]string{copyOf: original}
	}
	switch {
	case volume.Secret != nil:
		if !slices.ContainsFunc(c.Secrets, func(s secret) bool { return s.Metadata.Name == meta.Name }) {
			c.Secrets = append(c.Secrets, newSecret(meta, files))
		}
	case volume.ConfigMap != nil:
		c.ConfigMaps = addConfigMap(c.ConfigMaps, meta, files)
	default:
		c.Projected = addConfigMap(c.Projected, meta, files)
	}
}

func newSecret(meta metav1.ObjectMeta, files []provider.File) secret {
	object := secret{Metadata: meta, Data: map[string][]byte{}}
	for _, file := range files {
		object.Data[file.Path] = append([]byte{}, file.Data...)
	}
	return object
}

func addConfigMap(list []configMap, meta metav1.ObjectMeta, files []provider.File) []configMap {
	if slices.ContainsFunc(list, func(m configMap) bool { return m.Metadata.Name == meta.Name }) {
		return list
	}
	object := configMap{Metadata: meta, Data: map[string]string{}, BinaryData: map[string][]byte{}}
	for _, file := range files {
		if utf8.Valid(file.Data) {
			object.Data[file.Path] = string(file.Data)
		} else {
			object.BinaryData[file.Path] = file.Data
		}
	}
	return append(list, object)
}

// garbledInConfigMap reports whether the Slurm plugin delivers the file intact only from a Secret.
// In a ConfigMap it drops binaryData, and takes each \n in a text of one line for a line break.
func garbledInConfigMap(file provider.File) bool {
	text := string(file.Data)
	return !utf8.ValidString(text) || strings.Contains(text, `\n`) && !strings.Contains(text, "\n")
}
