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

	"github.com/vkubelet/vkubelet/provider"
)

// ConfigMap implements provider.Inputs.
func (p *podInputs) ConfigMap(ctx context.Context, name string) (*v1.ConfigMap, error) {
	namespace := p.pod.Load().Namespace
	found, err := p.resolver.sources.readAndFollow(ctx, follower{pod: p}, sourceKey{configMapKind, namespace, name})
	if err != nil || !found.exists {
		return nil, err
	}
	return &v1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Data:       maps.Clone(found.data), BinaryData: asBytes(found.binary),
	}, nil
}

// Secret implements provider.Inputs.
func (p *podInputs) Secret(ctx context.Context, name string) (*v1.Secret, error) {
	namespace := p.pod.Load().Namespace
	found, err := p.resolver.sources.readAndFollow(ctx, follower{pod: p}, sourceKey{secretKind, namespace, name})
	if err != nil || !found.exists {
		return nil, err
	}
	return found.secret(namespace, name), nil
}

func (c *content) secret(namespace, name string) *v1.Secret {
	return &v1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Type: c.secretType, Data: asBytes(c.data)}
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
		found, err := p.resolver.sources.readFresh(ctx, p, sourceKey{secretKind, pod.Namespace, ref.Name})
		if err != nil || !found.exists {
			missing = append(missing, ref.Name)
			continue
		}
		secrets = append(secrets, found.secret(pod.Namespace, ref.Name))
	}
	if len(missing) > 0 && ctx.Err() == nil && !p.released() {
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
	var name string
	switch {
	case volume.PersistentVolumeClaim != nil:
		name = volume.PersistentVolumeClaim.ClaimName
	case volume.Ephemeral != nil:
		name = ephemeral.VolumeClaimName(pod, volume)
	default:
		return nil, fmt.Errorf("volume %q has no claim", volume.Name)
	}

	claim, err := p.resolver.boundClaim(ctx, pod.Namespace, name)
	if err == nil && volume.Ephemeral != nil {
		err = ephemeral.VolumeIsForPod(pod, claim)
	}
	var bound *v1.PersistentVolume
	if err == nil {
		bound, err = p.resolver.volumeOf(ctx, claim)
	}
	if err != nil {
		return nil, fmt.Errorf("error processing PVC %s/%s: %w", pod.Namespace, name, err)
	}
	if err := checkAffinity(bound, p.resolver.opts.Node(p.pod.Load().Spec.NodeName)); err != nil {
		return nil, fmt.Errorf("MountVolume.NodeAffinity check failed for volume %q : %w", bound.Name, err)
	}
	return bound, nil
}

func (r *Resolver) boundClaim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error) {
	claim, err := request(ctx, func(ctx context.Context) (*v1.PersistentVolumeClaim, error) {
		return r.opts.Client.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	})
	switch {
	case err != nil:
		return nil, fmt.Errorf("failed to fetch PVC from API server: %w", err)
	case claim.DeletionTimestamp != nil && !slices.Contains(claim.Finalizers, protectionFinalizer):
		return nil, errors.New("PVC is being deleted")
	case claim.Status.Phase != v1.ClaimBound || claim.Spec.VolumeName == "":
		return nil, errors.New("PVC is not bound")
	}
	return claim, nil
}

func (r *Resolver) volumeOf(ctx context.Context, claim *v1.PersistentVolumeClaim) (*v1.PersistentVolume, error) {
	name := claim.Spec.VolumeName
	volume, err := request(ctx, func(ctx context.Context) (*v1.PersistentVolume, error) {
		return r.opts.Client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	})
	if err != nil {
		return nil, fmt.Errorf("failed to fetch PV %s from API server: %w", name, err)
	}
	if ref := volume.Spec.ClaimRef; ref == nil || ref.UID != claim.UID {
		return nil, fmt.Errorf("PV %s is not bound to this claim", name)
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
