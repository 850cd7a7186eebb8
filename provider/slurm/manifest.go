package slurm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

// maxInputsSize bounds the variables and files in one Manifest, which both the agent and the job hold in memory.
const maxInputsSize = 16 << 20

const reasonConfigError = "CreateContainerConfigError"

// resolvedInputs is the part of a Manifest that comes from the cluster.
type resolvedInputs struct {
	// Containers has every container's Env, or else its Waiting. It has no Image.
	Containers map[string]spool.Container
	Volumes    map[string]spool.Volume
	PodIPToken string

	// Blocked is nil if the pod can begin: its volumes and its first container's variables are there.
	// A later container's need not be, as an init container may create what they refer to.
	Blocked *missingInput
	// Problems are all that could not be brought up to date, each worth a warning event. While
	// there is any, resolve again after a while, as no Sync need follow the end of a failure.
	Problems []missingInput
}

// missingInput is a volume or a container's environment that cannot be resolved.
type missingInput struct {
	// Container is empty for a volume.
	Container string
	// Waiting is the state of the containers that it holds up.
	Waiting v1.ContainerStateWaiting
	// EventReason is the kubelet's, for an event with Waiting's message.
	EventReason string
}

// resolveInputs reads the pod's variables and files, and so may wait for the API server. What cannot
// be read keeps the value that it has in last, which is nil for a pod that has no Manifest yet.
func resolveInputs(ctx context.Context, pod *v1.Pod, in provider.Inputs, last *spool.Manifest) resolvedInputs {
	r := inputResolver{in: in, last: ptr.Deref(last, spool.Manifest{})}
	r.result = resolvedInputs{
		Containers: map[string]spool.Container{},
		Volumes:    map[string]spool.Volume{},
		PodIPToken: cmp.Or(r.last.PodIPToken, rand.Text()),
	}
	for _, container := range r.last.Containers {
		r.size += sizeOfEnv(container.Env)
	}
	for _, volume := range r.last.Volumes {
		r.size += sizeOfFiles(volume.Files)
	}

	containers := podspec.Containers(pod)
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		mounted := slices.ContainsFunc(containers, func(c podspec.Container) bool {
			return slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool { return mount.Name == volume.Name })
		})
		if mounted && podspec.HasFiles(volume) {
			r.addVolume(ctx, volume)
		}
	}
	firstEphemeral := len(containers) - len(pod.Spec.EphemeralContainers)
	for i, container := range containers[:firstEphemeral] {
		r.addContainer(ctx, container.Container, i == 0)
	}
	for i, container := range containers[firstEphemeral:] {
		// Admission has not seen it, and the job checks nothing. With no Env it cannot start.
		if err := checkEphemeral(pod, i); err != nil {
			r.result.Containers[container.Name] = spool.Container{Waiting: &v1.ContainerStateWaiting{Reason: reasonConfigError, Message: err.Error()}}
		} else {
			r.addContainer(ctx, container.Container, false)
		}
	}
	return r.result
}

// inputResolver replaces the last Manifest's inputs one by one.
type inputResolver struct {
	in     provider.Inputs
	last   spool.Manifest
	result resolvedInputs
	// size counts the inputs that have been replaced as they are now, and the others as they were.
	size int
}

func (r *inputResolver) addVolume(ctx context.Context, spec *v1.Volume) {
	volume, known := r.last.Volumes[spec.Name]
	files, err := r.in.Files(ctx, spec)
	if err == nil {
		err = r.resize(sizeOfFiles(volume.Files), sizeOfFiles(files))
	}
	if err == nil {
		r.result.Volumes[spec.Name] = spool.Volume{Files: files}
		return
	}
	neverRead := !known || volume.Error != ""
	if neverRead {
		volume.Error = err.Error()
	}
	r.result.Volumes[spec.Name] = volume
	message := fmt.Sprintf("MountVolume.SetUp failed for volume %q : %v", spec.Name, err)
	r.report(missingInput{Waiting: v1.ContainerStateWaiting{Reason: reasonCreating, Message: message}, EventReason: "FailedMount"}, neverRead)
}

func (r *inputResolver) addContainer(ctx context.Context, spec *v1.Container, first bool) {
	kept := r.last.Containers[spec.Name].Env
	env, err := r.readEnv(ctx, spec)
	if err == nil {
		err = r.resize(sizeOfEnv(kept), sizeOfEnv(&env))
	}
	if err == nil {
		r.result.Containers[spec.Name] = spool.Container{Env: &env}
		return
	}
	problem := missingInput{Container: spec.Name, Waiting: v1.ContainerStateWaiting{Reason: reasonConfigError, Message: err.Error()}, EventReason: "Failed"}
	// A source that has been deleted is no failed read: as under the kubelet, the next start waits for it.
	_, servicesErr := r.in.ServiceEnv()
	unread := errors.Is(err, provider.ErrUnread) || servicesErr != nil || ctx.Err() != nil
	if kept != nil && unread {
		r.result.Containers[spec.Name] = spool.Container{Env: kept}
		r.report(problem, false)
		return
	}
	r.size -= sizeOfEnv(kept)
	r.result.Containers[spec.Name] = spool.Container{Waiting: &problem.Waiting}
	r.report(problem, first)
}

func (r *inputResolver) readEnv(ctx context.Context, spec *v1.Container) (provider.Env, error) {
	if err := followEnvSources(ctx, spec, r.in); err != nil {
		return provider.Env{}, err
	}
	env, err := r.in.Env(ctx, spec, provider.EnvFacts{PodIPs: []string{r.result.PodIPToken}})
	switch {
	case err != nil:
		return provider.Env{}, err
	case env.SecretArgument:
		return provider.Env{}, errors.New("command or args: " + secretInCommandLine)
	case env.SecretSubPath:
		return provider.Env{}, errors.New("subPathExpr: " + secretInSubPath)
	}
	return env, nil
}

// followEnvSources has a Sync follow each change of a ConfigMap or a Secret that the container's variables
// name. Inputs.Env alone would not, but a job restarts its containers from the latest Manifest.
func followEnvSources(ctx context.Context, spec *v1.Container, in provider.Inputs) error {
	configMaps, secrets := sets.New[string](), sets.New[string]()
	for _, from := range spec.EnvFrom {
		if from.ConfigMapRef != nil {
			configMaps.Insert(from.ConfigMapRef.Name)
		} else if from.SecretRef != nil {
			secrets.Insert(from.SecretRef.Name)
		}
	}
	for _, variable := range spec.Env {
		if from := ptr.Deref(variable.ValueFrom, v1.EnvVarSource{}); from.ConfigMapKeyRef != nil {
			configMaps.Insert(from.ConfigMapKeyRef.Name)
		} else if from.SecretKeyRef != nil {
			secrets.Insert(from.SecretKeyRef.Name)
		}
	}
	for _, name := range sets.List(configMaps) {
		if _, err := in.ConfigMap(ctx, name); err != nil {
			return err
		}
	}
	for _, name := range sets.List(secrets) {
		if _, err := in.Secret(ctx, name); err != nil {
			return err
		}
	}
	return nil
}

// resize counts an input's new size in place of its old one, if that fits.
func (r *inputResolver) resize(old, size int) error {
	if r.size-old+size > maxInputsSize {
		return fmt.Errorf("the pod's variables, ConfigMaps and Secrets take more than the %d MiB that a job can be given: "+
			"put large files in the image or on a hostPath", maxInputsSize>>20)
	}
	r.size += size - old
	return nil
}

func (r *inputResolver) report(problem missingInput, blocks bool) {
	r.result.Problems = append(r.result.Problems, problem)
	if blocks && r.result.Blocked == nil {
		r.result.Blocked = &problem
	}
}

// entrySize is about what a file or a word takes besides its text, so that empty ones count too.
const entrySize = 64

func sizeOfFiles(files []provider.File) (size int) {
	for _, file := range files {
		size += entrySize + len(file.Path) + len(file.Data)
	}
	return size
}

func sizeOfEnv(env *provider.Env) (size int) {
	if env == nil {
		return 0
	}
	for _, variable := range env.Vars {
		size += entrySize + len(variable.Name) + len(variable.Value)
	}
	for _, word := range slices.Concat(env.Command, env.Args) {
		size += entrySize + len(word)
	}
	for _, mount := range env.VolumeMounts {
		size += entrySize + len(mount.SubPath)
	}
	return size
}
