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
