package inputs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// ConfigMap implements provider.Inputs.
func (p *podInputs) ConfigMap(ctx context.Context, name string) (*v1.ConfigMap, error) {
	s := Source{ConfigMapKind, p.pod.Load().Namespace, name}
	found, err := p.resolver.origin.readAndFollow(ctx, follower{pod: p}, s)
	if err != nil {
		return nil, err
	}
	return found.ConfigMap(s), nil
}

// Secret implements provider.Inputs.
func (p *podInputs) Secret(ctx context.Context, name string) (*v1.Secret, error) {
	s := Source{SecretKind, p.pod.Load().Namespace, name}
	found, err := p.resolver.origin.readAndFollow(ctx, follower{pod: p}, s)
	if err != nil {
		return nil, err
	}
	return found.Secret(s), nil
}

// ConfigMap returns the content as the ConfigMap s, or nil if that does not exist.
func (c *Content) ConfigMap(s Source) *v1.ConfigMap {
	if !c.exists {
		return nil
	}
	return &v1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: s.Name},
		Data:       maps.Clone(c.data), BinaryData: asBytes(c.binary),
	}
}

// Secret returns the content as the Secret s, or nil if that does not exist.
func (c *Content) Secret(s Source) *v1.Secret {
	if !c.exists {
		return nil
	}
	return &v1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: s.Name}, Type: c.secretType, Data: asBytes(c.data)}
}

func asBytes(data map[string]string) map[string][]byte {
	values := make(map[string][]byte, len(data))
	for key, value := range data {
		values[key] = []byte(value)
	}
	return values
}

// PullSecrets implements provider.Inputs.
func (p *podInputs) PullSecrets(ctx context.Context) []*v1.Secret {
	pod := p.pod.Load()
	var secrets []*v1.Secret
	var missing []string
	for _, ref := range pod.Spec.ImagePullSecrets {
		if ref.Name == "" { // the API server lets these through
			continue
		}
		s := Source{SecretKind, pod.Namespace, ref.Name}
		found, err := p.resolver.origin.readFresh(ctx, p, s)
		if err != nil || !found.exists {
			missing = append(missing, ref.Name)
			continue
		}
		secrets = append(secrets, found.Secret(s))
	}
	if len(missing) > 0 && ctx.Err() == nil && !p.released() && !p.resolver.offline {
		p.resolver.opts.Event(provider.Event{
			Pod: pod, Warning: true, Reason: "FailedToRetrieveImagePullSecret",
			Message: fmt.Sprintf("Unable to retrieve some image pull secrets (%s); attempting to pull the image may not succeed.", strings.Join(missing, ", ")),
		})
	}
	return secrets
}

// protectionFinalizer holds a deleted claim for as long as a pod uses it.
const protectionFinalizer = "kubernetes.io/pvc-protection"

// Claim implements provider.Inputs. A node may get claims and volumes, but not watch them.
func (p *podInputs) Claim(ctx context.Context, volume *v1.Volume) (*v1.PersistentVolume, error) {
	if p.released() {
		return nil, errReleased
	}
	pod := p.pod.Load()
	s, ok := claimOf(pod, volume)
	if !ok {
		return nil, fmt.Errorf("volume %q has no claim", volume.Name)
	}
	bound, err := p.boundVolume(ctx, s, volume.Ephemeral != nil)
	if err != nil {
		return nil, fmt.Errorf("error processing PVC %s/%s: %w", s.Namespace, s.Name, err)
	}
	if err := checkAffinity(bound, p.resolver.opts.Node(pod.Spec.NodeName)); err != nil {
		return nil, fmt.Errorf("MountVolume.NodeAffinity check failed for volume %q : %w", bound.Name, err)
	}
	return bound, nil
}

func claimOf(pod *v1.Pod, volume *v1.Volume) (Source, bool) {
	switch {
	case volume.PersistentVolumeClaim != nil:
		return Source{ClaimKind, pod.Namespace, volume.PersistentVolumeClaim.ClaimName}, true
	case volume.Ephemeral != nil:
		return Source{ClaimKind, pod.Namespace, ephemeral.VolumeClaimName(pod, volume)}, true
	}
	return Source{}, false
}

func (p *podInputs) boundVolume(ctx context.Context, s Source, mustOwn bool) (*v1.PersistentVolume, error) {
	claim, err := p.resolver.origin.claim(ctx, s)
	switch {
	case err != nil:
		return nil, err
	case claim.DeletionTimestamp != nil && !slices.Contains(claim.Finalizers, protectionFinalizer):
		return nil, errors.New("PVC is being deleted")
	case claim.Status.Phase != v1.ClaimBound || claim.Spec.VolumeName == "":
		return nil, errors.New("PVC is not bound")
	}
	if mustOwn {
		if err := ephemeral.VolumeIsForPod(p.pod.Load(), claim); err != nil {
			return nil, err
		}
	}
	volume, err := p.resolver.origin.volume(ctx, claim)
	if err != nil {
		return nil, err
	}
	if ref := volume.Spec.ClaimRef; ref == nil || ref.UID != claim.UID {
		return nil, fmt.Errorf("PV %s is not bound to this claim", claim.Spec.VolumeName)
	}
	if volume, err = kube.MigrateVolume(volume); err != nil {
		return nil, err
	}
	if recorder := p.resolver.recorder.Load(); recorder != nil {
		recorder.ClaimRead(s, Binding{Claim: claim, Volume: volume})
		p.noteClaimRead(s)
	}
	return volume, nil
}

func checkAffinity(volume *v1.PersistentVolume, node *v1.Node) error {
	affinity := volume.Spec.NodeAffinity
	if affinity == nil || affinity.Required == nil {
		return nil
	}
	matches, err := corev1.MatchNodeSelectorTerms(node, affinity.Required)
	if err == nil && !matches {
		return errors.New("no matching NodeSelectorTerms")
	}
	return err
}
