package gates

import (
	"context"

	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/balancer"
	"github.com/vkubelet/vkubelet/provider"
)

func balancerGate(c *config.Config) Gate {
	return Gate{
		Name:     LoadBalancer,
		Manifest: "load-balancer.yaml",
		// An agent of one namespace reads them all too, as a port may be taken in any.
		rights: []kube.Right{
			{Verbs: []string{"list", "watch"}, Resource: "nodes"},
			{Verbs: []string{"list", "watch"}, Group: discoveryv1.GroupName, Resource: "endpointslices"},
			{Verbs: []string{"patch"}, Resource: "services", Subresource: "status", Namespace: c.Namespace},
		},
		prepare: prepareBalancer,
	}
}

func prepareBalancer(ctx context.Context, n Node) (func(context.Context) error, error) {
	backend, mirrors := n.Provider.(provider.Balancer)
	if mirrors {
		if err := backend.CheckBalancer(ctx); err != nil {
			return nil, err
		}
	}
	return func(ctx context.Context) error {
		balancer.Run(ctx, balancer.Options{
			Client: n.Client, Node: n.Config.NodeName, Namespace: n.Config.Namespace, Backend: backend,
			Event: n.Events.Recorder(n.Config.NodeName).Service, Log: n.Log,
		})
		return nil
	}, nil
}
