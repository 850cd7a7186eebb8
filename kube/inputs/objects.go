package inputs

import (
	"context"
	"maps"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ConfigMap implements provider.Inputs.
func (p *podInputs) ConfigMap(ctx context.Context, name string) (*v1.ConfigMap, error) {
	namespace := p.pod.Load().Namespace
	found, err := p.resolver.sources.readAndFollow(ctx, follower{pod: p}, source{configMapKind, namespace, name})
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
	found, err := p.resolver.sources.readAndFollow(ctx, follower{pod: p}, source{secretKind, namespace, name})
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
