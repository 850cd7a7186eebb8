package gates

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/routes"
	"github.com/vkubelet/vkubelet/provider"
)

func routesGate() Gate {
	return Gate{
		Name:     Routes,
		Manifest: "routes.yaml",
		rights:   []kube.Right{{Verbs: []string{"list", "watch"}, Resource: "nodes"}},
		prepare:  prepareRoutes,
	}
}

// RoutesLocalNode says where the node with this address is, for the Routes gate.
func RoutesLocalNode(ctx context.Context, c *config.Config, client *kube.Client, ip netip.Addr) routes.LocalNode {
	return routes.LocalNode{NodeName: c.NodeName, Addresses: c.NodeIPs(ip), APIServer: routes.ServerAddresses(ctx, client.URL.Hostname())}
}

// prepareRoutes makes the first pass, so that the Node's first write has the true condition.
func prepareRoutes(ctx context.Context, n Node) (func(context.Context) error, error) {
	router, ok := n.Provider.(provider.Router)
	if !ok {
		return nil, fmt.Errorf("the %s provider keeps no routes", n.Config.Provider)
	}
	controller, err := routes.New(routes.Options{
		LocalNode: RoutesLocalNode(ctx, n.Config, n.Client, n.IP),
		Client:    n.Client,
		Router:    router,
		Report:    n.Nodes.First().SetPodNetwork,
		Event:     n.Events.Recorder(n.Config.NodeName).Node,
		Log:       n.Log,
	})
	if err != nil {
		return nil, err
	}
	n.Launch("watch of all Nodes", controller.Watch)
	if err := n.AwaitSync(ctx, "all Nodes", controller.HasSynced); err != nil {
		return nil, err
	}
	controller.Apply(ctx)
	return controller.Run, nil
}
