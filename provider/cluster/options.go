// Package cluster runs each pod as a pod of another Kubernetes cluster.
//
// The agent's cluster is called home, and the other one remote. Nothing is kept on
// disk: the remote objects' labels and the home pod's status say all there is.
package cluster

import (
	"context"

	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/provider"
)

// Options configures the provider.
type Options struct {
	Remote *rest.Config
	// AllowHostAccess lets pods reach into the remote nodes: hostPath, host
	// namespaces, privileged containers and the like.
	AllowHostAccess bool
	// PodsRouted says that home reaches the remote pods at their addresses, which may then be published.
	PodsRouted bool
	// ClusterDomain is the home cluster's, and ends a pod's full name.
	ClusterDomain string
	// NodeSelector picks the remote nodes that are used and counted.
	NodeSelector map[string]string
	// LoadBalancers has Probe check the rights to mirror Services too.
	LoadBalancers bool
	// LoadBalancerClass is that of new remote Services; empty means the remote cluster's default.
	LoadBalancerClass string
}

// Opener returns the provider's Open, which succeeds while the remote cluster is away.
func Opener(options Options) provider.Open {
	return func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		return open(ctx, options, host)
	}
}
