package cluster

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// isAbsent trusts only the API server's word: a proxy answers 404 for a backend that it has lost.
func isAbsent(err error) bool {
	return apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err)
}

func notOurs(what kind, name string) error {
	return fmt.Errorf("the remote cluster has a %s %s that lacks this node's ownership mark; it is left alone, and the name cannot be used until it is gone", what, name)
}

// getPod returns nil unless the server has a pod of ours under the name.
func (c *cluster) getPod(ctx context.Context, namespace, name string) (*v1.Pod, error) {
	remote, err := c.client.CoreV1().Pods(namespace).Get(ctx, name, metav1.GetOptions{})
	if isAbsent(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if _, ours := c.owner.homeUID(remote); !ours {
		return nil, nil
	}
	return remote, nil
}

func (c *cluster) deletePod(ctx context.Context, remote *v1.Pod, grace *int64) error {
	err := c.client.CoreV1().Pods(remote.Namespace).Delete(ctx, remote.Name, metav1.DeleteOptions{
		GracePeriodSeconds: grace, Preconditions: &metav1.Preconditions{UID: &remote.UID},
	})
	if isAbsent(err) {
		return nil
	}
	return err
}

// getMirror returns nil if the server has no such object.
func (c *cluster) getMirror(ctx context.Context, key objectKey) (found *mirror, err error) {
	if key.kind == configMapKind {
		var configMap *v1.ConfigMap
		if configMap, err = c.client.CoreV1().ConfigMaps(key.namespace).Get(ctx, key.name, metav1.GetOptions{}); err == nil {
			found = fromConfigMap(configMap)
		}
	} else {
		var secret *v1.Secret
		if secret, err = c.client.CoreV1().Secrets(key.namespace).Get(ctx, key.name, metav1.GetOptions{}); err == nil {
			found = fromSecret(secret)
		}
	}
	if isAbsent(err) {
		return nil, nil
	}
	return found, err
}

// writeMirror updates an object that has a resource version, and creates any other. It returns the new version.
func (c *cluster) writeMirror(ctx context.Context, k kind, m *mirror) (string, error) {
	if k == configMapKind {
		return write(ctx, c.client.CoreV1().ConfigMaps(m.Namespace), &v1.ConfigMap{ObjectMeta: m.ObjectMeta, Data: m.text, BinaryData: m.binary})
	}
	return write(ctx, c.client.CoreV1().Secrets(m.Namespace), &v1.Secret{ObjectMeta: m.ObjectMeta, Data: m.binary, Type: m.secretType})
}

type writer[T metav1.Object] interface {
	Create(context.Context, T, metav1.CreateOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
}

func write[T metav1.Object](ctx context.Context, to writer[T], object T) (version string, err error) {
	if object.GetResourceVersion() == "" {
		object, err = to.Create(ctx, object, metav1.CreateOptions{})
	} else {
		object, err = to.Update(ctx, object, metav1.UpdateOptions{})
	}
	if err != nil {
		return "", err
	}
	return object.GetResourceVersion(), nil
}

func (c *cluster) deleteMirror(ctx context.Context, key objectKey, found *mirror) error {
	remove := c.client.CoreV1().Secrets(key.namespace).Delete
	if key.kind == configMapKind {
		remove = c.client.CoreV1().ConfigMaps(key.namespace).Delete
	}
	c.replaced.Set(mirrorVersion{key, found.ResourceVersion}, nil, tombstoneLife)
	unchanged := &metav1.Preconditions{UID: &found.UID, ResourceVersion: &found.ResourceVersion}
	if err := remove(ctx, key.name, metav1.DeleteOptions{Preconditions: unchanged}); !isAbsent(err) {
		return err
	}
	return nil
}
