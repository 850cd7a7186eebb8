package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
)

const appliedKey = ownPrefix + "applied"

// applied is the changeable part of a home pod. The remote pod keeps the last one
// that it was given, so that what its own cluster added or rewrote is left alone.
type applied struct {
	Labels      map[string]string `json:"labels,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
	Images      map[string]string `json:"images,omitempty"`
	// Resources are by container, and under "" those of the whole pod.
	Resources map[string]v1.ResourceRequirements `json:"resources,omitempty"`
}

func appliedOf(home *v1.Pod) applied {
	a := applied{
		Labels: maps.Clone(home.Labels), Annotations: maps.Clone(home.Annotations),
		Images: map[string]string{}, Resources: map[string]v1.ResourceRequirements{},
	}
	maps.DeleteFunc(a.Labels, func(key, _ string) bool { return strings.HasPrefix(key, ownPrefix) })
	maps.DeleteFunc(a.Annotations, func(key, _ string) bool { return !annotationCrosses(key) })
	for _, container := range containersOf(&home.Spec) {
		a.Images[container.Name], a.Resources[container.Name] = container.Image, container.Resources
	}
	if home.Spec.Resources != nil {
		a.Resources[""] = *home.Spec.Resources
	}
	return a
}

// annotationCrosses is a short list, because others ask a cluster for identities,
// networks and sidecars that are not the home pod's to have.
func annotationCrosses(key string) bool {
	return strings.HasPrefix(key, "prometheus.io/") || slices.Contains([]string{
		"kubectl.kubernetes.io/default-container", "kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth",
		"cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt",
	}, key)
}

// lastApplied is empty if the annotation was damaged, and then all is applied anew.
func lastApplied(remote *v1.Pod) applied {
	var a applied
	if json.Unmarshal([]byte(remote.Annotations[appliedKey]), &a) != nil {
		return applied{}
	}
	return a
}

func (a applied) String() string {
	text, _ := json.Marshal(a) // strings and quantities always encode
	return string(text)
}

// outline is a pod with just the labels, annotations and images, and spec's containers.
func (a applied) outline(spec *v1.PodSpec) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{
		// With a key in both outlines, a patch never replaces a whole map.
		Labels: map[string]string{uidKey: ""}, Annotations: map[string]string{appliedKey: a.String()},
	}}
	maps.Copy(pod.Labels, a.Labels)
	maps.Copy(pod.Annotations, a.Annotations)
	pod.Spec = outlineSpec(spec, func(c *v1.Container) { c.Image = a.Images[c.Name] })
	return pod
}

func outlineSpec(spec *v1.PodSpec, fill func(*v1.Container)) v1.PodSpec {
	outline := func(containers []v1.Container) (named []v1.Container) {
		for i := range containers {
			named = append(named, v1.Container{Name: containers[i].Name})
			fill(&named[i])
		}
		return named
	}
	return v1.PodSpec{InitContainers: outline(spec.InitContainers), Containers: outline(spec.Containers)}
}

// sizes is a pod with just the resources, and spec's containers.
func (a applied) sizes(spec *v1.PodSpec) *v1.Pod {
	pod := &v1.Pod{Spec: outlineSpec(spec, func(c *v1.Container) { c.Resources = a.Resources[c.Name] })}
	if whole, set := a.Resources[""]; set {
		pod.Spec.Resources = &whole
	}
	return pod
}

// update passes on what has changed at home. A failed resize holds nothing else up.
func (j *job) update(ctx context.Context) error {
	last, next := lastApplied(j.remote), appliedOf(j.home)
	var resizeErr error
	if !equality.Semantic.DeepEqual(last.Resources, next.Resources) {
		if resizeErr = j.patch(ctx, last.sizes(&j.home.Spec), next.sizes(&j.home.Spec), "resize"); resizeErr != nil {
			j.resizeError, next.Resources = "the remote cluster refused the resize: "+resizeErr.Error(), last.Resources
		}
	}
	var err error
	if next.String() != last.String() {
		err = j.patch(ctx, last.outline(&j.home.Spec), next.outline(&j.home.Spec))
	}
	if err = errors.Join(resizeErr, err, j.addEphemeral(ctx)); err != nil {
		return fmt.Errorf("cannot update the remote pod: %w", err)
	}
	return nil
}

func (j *job) addEphemeral(ctx context.Context) error {
	var errs []error
	for i := range j.home.Spec.EphemeralContainers {
		container := &j.home.Spec.EphemeralContainers[i]
		isIt := func(c v1.EphemeralContainer) bool { return c.Name == container.Name }
		if slices.ContainsFunc(j.remote.Spec.EphemeralContainers, isIt) || j.options.checkEphemeral(j.home, i) != nil {
			continue
		}
		added, err := remoteEphemeral(ctx, j.home, i, j.inputs)
		if err == nil {
			err = j.patch(ctx, &v1.Pod{}, &v1.Pod{Spec: v1.PodSpec{EphemeralContainers: []v1.EphemeralContainer{added}}}, "ephemeralcontainers")
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// annotate sets one of the provider's annotations on the remote pod.
func (j *job) annotate(ctx context.Context, key, value string) error {
	return j.patch(ctx, &v1.Pod{}, &v1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{key: value}}})
}

// patch changes what differs between two outlines, in that very remote pod or not at all.
func (j *job) patch(ctx context.Context, from, to *v1.Pod, subresource ...string) error {
	to.UID = j.remote.UID
	before, _ := json.Marshal(from) // a pod always encodes
	after, _ := json.Marshal(to)
	patch, err := strategicpatch.CreateTwoWayMergePatch(before, after, v1.Pod{})
	if err == nil {
		_, err = j.client.CoreV1().Pods(j.remote.Namespace).Patch(ctx, j.remote.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, subresource...)
	}
	return err
}
