package inputs

import (
	"context"
	"fmt"
	"maps"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
