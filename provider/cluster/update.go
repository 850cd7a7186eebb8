package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// appliedState is the mutable part of a home pod. As with kubectl apply, the remote pod has the last
// one in an annotation, so that what the remote cluster added or rewrote is left alone.
type appliedState struct {
	Labels      map[string]string `json:"labels,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
	Images      map[string]string `json:"images,omitempty"`
	// Resources are keyed by container name. The pod-level resources have the key "".
	Resources map[string]v1.ResourceRequirements `json:"resources,omitempty"`
}

func appliedStateOf(home *v1.Pod) appliedState {
	a := appliedState{
		Labels: maps.Clone(home.Labels), Annotations: maps.Clone(home.Annotations),
		Images: map[string]string{}, Resources: map[string]v1.ResourceRequirements{},
	}
	maps.DeleteFunc(a.Labels, func(key, _ string) bool { return strings.HasPrefix(key, remoteapi.KeyPrefix) })
	maps.DeleteFunc(a.Annotations, func(key, _ string) bool { return !annotationCrosses(key) })
	for _, container := range slices.Concat(home.Spec.InitContainers, home.Spec.Containers) {
		a.Images[container.Name], a.Resources[container.Name] = container.Image, container.Resources
	}
	if home.Spec.Resources != nil {
		a.Resources[""] = *home.Spec.Resources
	}
	return a
}

// annotationCrosses allows only a short list, because other annotations ask a cluster for identities,
// networks and sidecars that are not the home pod's to have.
func annotationCrosses(key string) bool {
	return strings.HasPrefix(key, "prometheus.io/") || slices.Contains([]string{
		"kubectl.kubernetes.io/default-container", "kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth",
		"cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt",
	}, key)
}

// lastApplied is empty if the annotation was damaged, and then everything is applied again.
func lastApplied(remote *v1.Pod) appliedState {
	var a appliedState
	if json.Unmarshal([]byte(remote.Annotations[remoteapi.AppliedKey]), &a) != nil {
		return appliedState{}
	}
	return a
}

func (a appliedState) String() string {
	text, _ := json.Marshal(a) // strings and quantities always encode
	return string(text)
}

// outline is a partial pod to compute a patch from. It has only the labels, annotations and images.
func (a appliedState) outline(spec *v1.PodSpec) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{
		// With a key in both outlines, a patch never replaces a whole map.
		Labels: map[string]string{uidKey: ""}, Annotations: map[string]string{remoteapi.AppliedKey: a.String()},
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

// resourcesOutline is a partial pod with only the resources, for the resize subresource.
func (a appliedState) resourcesOutline(spec *v1.PodSpec) *v1.Pod {
	pod := &v1.Pod{Spec: outlineSpec(spec, func(c *v1.Container) { c.Resources = a.Resources[c.Name] })}
	if whole, set := a.Resources[""]; set {
		pod.Spec.Resources = &whole
	}
	return pod
}

// update applies the home pod's changes to the remote pod. A failed resize does not block the other changes.
func (s *podSync) update(ctx context.Context) error {
	last, next := lastApplied(s.pod.remote), appliedStateOf(s.pod.home)
	var resizeErr error
	if !equality.Semantic.DeepEqual(last.Resources, next.Resources) {
		if resizeErr = s.patch(ctx, last.resourcesOutline(&s.pod.home.Spec), next.resourcesOutline(&s.pod.home.Spec), "resize"); resizeErr != nil {
			s.resizeError = "the remote cluster refused the resize: " + resizeErr.Error()
			next.Resources = last.Resources
		}
	}
	var err error
	if next.String() != last.String() {
		err = s.patch(ctx, last.outline(&s.pod.home.Spec), next.outline(&s.pod.home.Spec))
	}
	if err = errors.Join(resizeErr, err, s.addEphemeral(ctx)); err != nil {
		return fmt.Errorf("cannot update the remote pod: %w", err)
	}
	return nil
}

func (s *podSync) addEphemeral(ctx context.Context) error {
	var errs []error
	for i := range s.pod.home.Spec.EphemeralContainers {
		container := &s.pod.home.Spec.EphemeralContainers[i]
		sameName := func(c v1.EphemeralContainer) bool { return c.Name == container.Name }
		if slices.ContainsFunc(s.pod.remote.Spec.EphemeralContainers, sameName) || s.cluster.CheckEphemeral(s.pod.home, i) != nil {
			continue
		}
		added, err := remoteEphemeral(ctx, s.pod.home, i, s.inputs, s.cluster.exports.Env(s.pod.home))
		if err == nil {
			err = s.patch(ctx, &v1.Pod{}, &v1.Pod{Spec: v1.PodSpec{EphemeralContainers: []v1.EphemeralContainer{added}}}, "ephemeralcontainers")
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// annotate sets one of the provider's annotations on the remote pod.
func (s *podSync) annotate(ctx context.Context, key, value string) error {
	return s.patch(ctx, &v1.Pod{}, &v1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{key: value}}})
}

// patch changes what differs between two outlines, with the remote pod's UID as a precondition.
func (s *podSync) patch(ctx context.Context, from, to *v1.Pod, subresource ...string) error {
	to.UID = s.pod.remote.UID
	before, _ := json.Marshal(from) // a pod always encodes
	after, _ := json.Marshal(to)
	patch, err := strategicpatch.CreateTwoWayMergePatch(before, after, v1.Pod{})
	if err == nil {
		_, err = s.cluster.client.Core.Pods(s.pod.remote.Namespace).Patch(ctx, s.pod.remote.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, subresource...)
	}
	return err
}

// A kubelet rewrites a pod's volumes only when it syncs the pod: about once a minute, and
// at once when the pod changes. So after a mounted mirror changes, the provider changes an
// annotation. The kubelet reads the mirror from a watch of its own, which may be behind its
// watch of pods, so the annotation changes a second time after a pause.
const (
	volumesVersionKey = remoteapi.KeyPrefix + "volumes-version"
	// firstRefreshSuffix is appended to the annotation's value by the first change, and removed by the second.
	firstRefreshSuffix = "-new"
	// refreshDelay is also the least time between two refreshes, however often the mirrors change.
	refreshDelay = 2 * time.Second

	// A mirror that many pods mount may change continuously. So the node's pods share a budget of
	// refreshes, and when that is spent, each has one per busyRefreshDelay.
	refreshesPerSecond, refreshBurst = 10, 500
	busyRefreshDelay                 = 30 * time.Second
)

// refreshVolumes has the remote kubelet rewrite the pod's volumes, if their mirrors have changed.
func (s *podSync) refreshVolumes(ctx context.Context) error {
	shown, version := s.pod.remote.Annotations[volumesVersionKey], s.tracked.volumesVersion
	if shown == version || version == "" {
		return nil
	}
	switch since := time.Since(s.tracked.volumesRefreshedAt); {
	case since < refreshDelay:
		s.syncAfter(refreshDelay - since)
		return nil
	case since < busyRefreshDelay && !s.cluster.refreshBudget.Allow():
		s.syncAfter(refreshDelay)
		return nil
	}
	next := version + firstRefreshSuffix
	if shown == next {
		next = version
	}
	if err := s.annotate(ctx, volumesVersionKey, next); err != nil {
		return fmt.Errorf("cannot refresh the remote pod's volumes: %w", err)
	}
	if next != version {
		s.tracked.volumesRefreshedAt = time.Now()
		s.syncAfter(refreshDelay)
	}
	return nil
}
