// Package cluster runs each pod as a pod of another Kubernetes cluster.
//
// The agent's cluster is called home, and the other one remote. Nothing is kept on
// disk: the remote objects' labels and the home pod's status say all there is.
package cluster

import "github.com/vkubelet/vkubelet/provider"

// Kind declares the cluster provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:         "cluster",
		Summary:      "runs each pod as a pod of another Kubernetes cluster",
		Capabilities: provider.Capabilities{LoadBalancers: true, NeedsClusterID: true},
		Settings:     func() provider.Settings { return new(Settings) },
	}
}
