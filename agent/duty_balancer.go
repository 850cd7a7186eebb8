package agent

import (
	"context"

	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/balancer"
	"github.com/vkubelet/vkubelet/kube/diagnose"
	"github.com/vkubelet/vkubelet/provider"
)

func (c *Config) balancerDuty() duty {
	return duty{
		gate:     "LoadBalancer",
		manifest: "load-balancer.yaml",
		// An agent of one namespace reads them all too, as a port may be taken in any.
		rights: []kube.Right{
			{Verbs: []string{"list", "watch"}, Resource: "nodes"},
			{Verbs: []string{"list", "watch"}, Group: discoveryv1.GroupName, Resource: "endpointslices"},
			{Verbs: []string{"patch"}, Resource: "services", Subresource: "status", Namespace: c.Namespace},
		},
		prepare: prepareBalancer,
		check: func(ctx context.Context, _ *doctor, cluster *diagnose.Cluster) findings {
			const check diagnose.Check = "LoadBalancer gate"
			found := balancer.Inspect(ctx, cluster.Client(), check, c.NodeName, c.Namespace)
			if c.Provider.onHost() {
				found = append(found, balancer.InspectHost(check)...)
			}
			return found
		},
	}
}

// balancerLabels are none with the gate off, which takes them from the Node again.
func (c *Config) balancerLabels() map[string]string {
	if !c.FeatureGates.LoadBalancer {
		return nil
	}
	return balancer.NodeLabels(!c.Provider.onHost(), c.Namespace)
}

func prepareBalancer(ctx context.Context, n *servedNode) (func(context.Context) error, error) {
	backend, mirrors := n.provider.(provider.Balancer)
	if mirrors {
		if err := backend.CheckBalancer(ctx); err != nil {
			return nil, err
		}
	}
	return func(ctx context.Context) error {
		balancer.Run(ctx, balancer.Options{
			Client: n.client, Node: n.Config.NodeName, Namespace: n.Config.Namespace, Backend: backend,
			Event: n.events.Recorder(n.Config.NodeName).Service, Log: n.Log,
		})
		return nil
	}, nil
}
