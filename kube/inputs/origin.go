package inputs

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
)

// origin is where a Resolver's objects come from: the API server, or what was last known of it.
type origin interface {
	// These five are described at sourceCache.
	readFresh(ctx context.Context, pod *podInputs, s Source) (*Content, error)
	readAndFollow(ctx context.Context, f follower, s Source) (*Content, error)
	follow(f follower, s Source, seen *Content)
	unfollow(f follower, s Source)
	release(pod *podInputs)

	claim(ctx context.Context, s Source) (*v1.PersistentVolumeClaim, error)
	volume(ctx context.Context, claim *v1.PersistentVolumeClaim) (*v1.PersistentVolume, error)
	token(ctx context.Context, pod *podInputs, projection *v1.ServiceAccountTokenProjection) (string, error)
	servicesIn(namespace string) []*v1.Service
	clusterServices() (ClusterServices, error)
}

// apiServer is the origin of a Resolver that has a client.
type apiServer struct {
	*sourceCache
	resolver *Resolver
}

func (a apiServer) claim(ctx context.Context, s Source) (*v1.PersistentVolumeClaim, error) {
	claim, err := kube.Request(ctx, func(ctx context.Context) (*v1.PersistentVolumeClaim, error) {
		return a.client.CoreV1().PersistentVolumeClaims(s.Namespace).Get(ctx, s.Name, metav1.GetOptions{})
	})
	if err != nil {
		return nil, fmt.Errorf("failed to fetch PVC from API server: %w", err)
	}
	return claim, nil
}

func (a apiServer) volume(ctx context.Context, claim *v1.PersistentVolumeClaim) (*v1.PersistentVolume, error) {
	name := claim.Spec.VolumeName
	volume, err := kube.Request(ctx, func(ctx context.Context) (*v1.PersistentVolume, error) {
		return a.client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	})
	if err != nil {
		return nil, fmt.Errorf("failed to fetch PV %s from API server: %w", name, err)
	}
	return volume, nil
}

func (apiServer) token(ctx context.Context, pod *podInputs, projection *v1.ServiceAccountTokenProjection) (string, error) {
	return pod.token(ctx, projection)
}

func (a apiServer) servicesIn(namespace string) []*v1.Service {
	return a.resolver.ServicesIn(namespace)
}

func (a apiServer) clusterServices() (ClusterServices, error) { return a.resolver.ClusterServices() }
