package inputs

import (
	"context"
	"fmt"
	"maps"
	"strings"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
)

type sourceKind string

const (
	configMapKind sourceKind = "ConfigMap"
	secretKind    sourceKind = "Secret"
)

// sourceKey names a ConfigMap or a Secret.
type sourceKey struct {
	kind            sourceKind
	namespace, name string
}

func (s sourceKey) String() string { return fmt.Sprintf("%s %s/%s", s.kind, s.namespace, s.name) }

func (s sourceKey) notFound() error {
	return fmt.Errorf("%s %q not found", strings.ToLower(string(s.kind)), s.name)
}

func (s sourceKey) get(ctx context.Context, client kube.CoreClient) (*content, error) {
	var object runtime.Object
	var err error
	if s.kind == secretKind {
		object, err = client.CoreV1().Secrets(s.namespace).Get(ctx, s.name, metav1.GetOptions{})
	} else {
		object, err = client.CoreV1().ConfigMaps(s.namespace).Get(ctx, s.name, metav1.GetOptions{})
	}
	if apierrors.IsNotFound(err) {
		return &content{}, nil
	}
	if err != nil {
		return nil, err
	}
	return contentOf(object), nil
}

func (s sourceKey) listWatch(client kube.CoreClient) cache.ListerWatcherWithContext {
	byName := fields.OneTermEqualSelector(metav1.ObjectNameField, s.name).String()
	if s.kind == secretKind {
		return cache.ToListerWatcherWithContext(kube.ListWatch(client, client.CoreV1().Secrets(s.namespace), byName))
	}
	return cache.ToListerWatcherWithContext(kube.ListWatch(client, client.CoreV1().ConfigMaps(s.namespace), byName))
}

// content is all that is kept of a source. It is never modified.
type content struct {
	exists, immutable bool
	data              map[string]string
	// binary is a ConfigMap's binaryData, which volumes see and variables do not.
	binary     map[string]string
	secretType v1.SecretType
}

func contentOf(object runtime.Object) *content {
	switch o := object.(type) {
	case *v1.ConfigMap:
		return &content{exists: true, immutable: isTrue(o.Immutable), data: o.Data, binary: asStrings(o.BinaryData)}
	case *v1.Secret:
		return &content{exists: true, immutable: isTrue(o.Immutable), data: asStrings(o.Data), secretType: o.Type}
	}
	return &content{}
}

// sameData is true of two nil contents, which stand for a source that could not be read.
func (c *content) sameData(other *content) bool {
	if c == nil || other == nil {
		return c == other
	}
	return c.exists == other.exists && maps.Equal(c.data, other.data) && maps.Equal(c.binary, other.binary)
}

func asStrings(data map[string][]byte) map[string]string {
	if len(data) == 0 {
		return nil
	}
	values := make(map[string]string, len(data))
	for key, value := range data {
		values[key] = string(value)
	}
	return values
}

func isTrue(flag *bool) bool { return flag != nil && *flag }
