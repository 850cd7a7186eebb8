package inputs

import (
	"context"
	"errors"
	"fmt"
	"net/url"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// firstOfflineVersion is a FilesVersion that the cluster's inputs never reach, so that
// a provider writes a pod's volumes again, with their tokens, once those take over.
const firstOfflineVersion = 1 << 63

// LastKnown holds what a Recorder was given. Each call returns objects of the caller's own.
type LastKnown interface {
	// ConfigMap and Secret return nil for one that was known not to exist.
	ConfigMap(Source) (*v1.ConfigMap, error)
	Secret(Source) (*v1.Secret, error)
	Binding(Source) (Binding, error)
	// ServicesIn returns none where none are known.
	ServicesIn(namespace string) []*v1.Service
	ClusterServices() (ClusterServices, error)
}

// Offline gives pods their provider.Inputs with no API server. It has no background work.
type Offline struct{ resolver *Resolver }

// NewOffline uses only two of opts: Node, and APIServer, which may be nil. The
// KUBERNETES_* variables point to it only if it is not known where they pointed before.
func NewOffline(opts Options, last LastKnown) Offline {
	r := newResolver(opts)
	r.origin = lastKnownOrigin{last: last, server: opts.APIServer}
	r.offline = true
	return Offline{r}
}

// For is as Resolver.For.
func (o Offline) For(pod *v1.Pod) provider.Inputs { return o.resolver.For(pod) }

// Release is as Resolver.Release.
func (o Offline) Release(uid types.UID) { o.resolver.Release(uid) }

// lastKnownOrigin caches nothing, and has no changes to follow.
type lastKnownOrigin struct {
	last   LastKnown
	server *url.URL
}

func (o lastKnownOrigin) readFresh(_ context.Context, pod *podInputs, s Source) (*Content, error) {
	if pod.released() {
		return nil, errReleased
	}
	content, err := o.read(s)
	if err != nil {
		return nil, fmt.Errorf("%w %s with no API server: %w", provider.ErrUnread, s, err)
	}
	return content, nil
}

func (o lastKnownOrigin) read(s Source) (*Content, error) {
	if s.Kind == SecretKind {
		secret, err := o.last.Secret(s)
		if secret == nil {
			return &Content{}, err
		}
		return contentOf(secret), err
	}
	configMap, err := o.last.ConfigMap(s)
	if configMap == nil {
		return &Content{}, err
	}
	return contentOf(configMap), err
}

func (o lastKnownOrigin) readAndFollow(ctx context.Context, f follower, s Source) (*Content, error) {
	return o.readFresh(ctx, f.pod, s)
}

func (lastKnownOrigin) follow(follower, Source, *Content) {}
func (lastKnownOrigin) unfollow(follower, Source)         {}
func (lastKnownOrigin) release(*podInputs)                {}

func (o lastKnownOrigin) claim(_ context.Context, s Source) (*v1.PersistentVolumeClaim, error) {
	binding, err := o.last.Binding(s)
	return binding.Claim, err
}

func (o lastKnownOrigin) volume(_ context.Context, claim *v1.PersistentVolumeClaim) (*v1.PersistentVolume, error) {
	binding, err := o.last.Binding(Source{ClaimKind, claim.Namespace, claim.Name})
	return binding.Volume, err
}

func (lastKnownOrigin) token(_ context.Context, pod *podInputs, _ *v1.ServiceAccountTokenProjection) (string, error) {
	if !pod.LastKnown() {
		return "", errors.New("a static pod gets no service-account token")
	}
	return "", nil
}

func (o lastKnownOrigin) servicesIn(namespace string) []*v1.Service {
	return o.last.ServicesIn(namespace)
}

// clusterServices does without them if they are not known, as a static pod runs before there is a cluster.
func (o lastKnownOrigin) clusterServices() (ClusterServices, error) {
	if shared, err := o.last.ClusterServices(); err == nil {
		return shared, nil
	}
	if o.server == nil {
		return ClusterServices{}, nil
	}
	api, err := directAPIService(o.server)
	return ClusterServices{API: api, Direct: true}, err
}
