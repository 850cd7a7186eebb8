package agent

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/diagnose"
	"github.com/vkubelet/vkubelet/kube/routes"
	"github.com/vkubelet/vkubelet/provider"
)

func routesDuty() duty {
	return duty{
		gate:     "Routes",
		manifest: "routes.yaml",
		rights:   []kube.Right{{Verbs: []string{"list", "watch"}, Resource: "nodes"}},
		prepare:  prepareRoutes,
		check:    checkRoutes,
	}
}

func (c *Config) routesPlace(ctx context.Context, client *kube.Client, ip netip.Addr) routes.Place {
	return routes.Place{NodeName: c.NodeName, Addresses: c.nodeIPs(ip), APIServer: routes.ServerAddresses(ctx, client.URL.Hostname())}
}

// prepareRoutes makes the first pass, so that the Node's first write has the true condition.
func prepareRoutes(ctx context.Context, n *servedNode) (func(context.Context) error, error) {
	router, ok := n.provider.(provider.Router)
	if !ok {
		return nil, fmt.Errorf("the %s provider keeps no routes", n.Config.Provider)
	}
	controller, err := routes.New(routes.Options{
		Place:  n.Config.routesPlace(ctx, n.client, n.ip),
		Client: n.client,
		Router: router,
		Report: n.nodes.First().SetPodNetwork,
		Event:  n.events.Recorder(n.Config.NodeName).Node,
		Log:    n.Log,
	})
	if err != nil {
		return nil, err
	}
	n.launch("watch of all Nodes", controller.Watch)
	if err := n.awaitSync(ctx, "all Nodes", controller.HasSynced); err != nil {
		return nil, err
	}
	controller.Apply(ctx)
	return controller.Run, nil
}

func checkRoutes(ctx context.Context, d *doctor, cluster *diagnose.Cluster) (found findings) {
	const check diagnose.Check = "Routes gate"
	list, err := cluster.Client().CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return findings{check.Warn("cannot list the Nodes: %v", err).Run("kubectl get nodes, with the agent's kubeconfig")}
	}
	nodes := make([]*v1.Node, len(list.Items))
	for i := range nodes {
		nodes[i] = &list.Items[i]
	}
	ip := d.config.NodeIP
	if !ip.IsValid() {
		ip = cluster.LocalIP
	}
	routing, err := d.InspectRoutes(d.config.routesPlace(ctx, cluster.Client(), ip).Topology(nodes))
	if err != nil {
		return findings{check.Fail("%v", err).Run("ip route")}
	}

	// A Node gets its pod CIDRs only once it is registered.
	if routing.Fault != "" && slices.ContainsFunc(nodes, func(n *v1.Node) bool { return n.Name == d.config.NodeName }) {
		found = append(found, check.Fail("%s", routing.Fault).Fix("do as that says"))
	}
	for _, unrouted := range routing.Unrouted {
		found = append(found, check.Warn("no route to %s", unrouted).
			Fix("mend that, or delete the Node if it is gone for good: kubectl delete node %s", unrouted.Node))
	}
	switch {
	case len(routing.Missing) == 0:
		return append(found, check.OK("routes to other nodes' pod CIDRs in place: %d", routing.Routed))
	case d.agentRuns():
		return append(found, check.Fail("the agent is running, but the routes to %v are missing", routing.Missing).Fix(diagnose.ReadTheLog))
	}
	return append(found, check.OK("routes to other nodes' pod CIDRs in place: %d; for the agent to add: %d", routing.Routed, len(routing.Missing)))
}
