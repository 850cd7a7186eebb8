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
