package podsync

import (
	"context"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// DaemonSetOf asks the API server for the DaemonSet that controls the pod. It returns nil
// if there is none. A node's own credentials get a Forbidden error.
func (s *Syncer) DaemonSetOf(ctx context.Context, pod *v1.Pod) (*appsv1.DaemonSet, error) {
	owner := metav1.GetControllerOfNoCopy(pod)
	if owner == nil || owner.Kind != "DaemonSet" || owner.APIVersion != appsv1.SchemeGroupVersion.String() {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	set, err := s.opts.Client.AppsV1().DaemonSets(pod.Namespace).Get(ctx, owner.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err), err == nil && set.UID != owner.UID:
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("get the pod's DaemonSet: %w", err)
	}
	return set, nil
}
