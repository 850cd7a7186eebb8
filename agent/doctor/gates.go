package doctor

import (
	"context"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/gates"
	"github.com/vkubelet/vkubelet/kube/balancer"
	"github.com/vkubelet/vkubelet/provider"
)

func (d *doctor) checkGates(ctx context.Context, cluster *apiServer) {
	if d.skipIfWrong([]string{config.GatesVariable}, "feature gates") {
		return
	}
	for _, gate := range gates.Enabled(d.config) {
		check := checkName(gate.Name + " gate")
		d.run(ctx, check, func(ctx context.Context) findings {
			missing, err := gate.MissingRights(ctx, cluster.client)
			switch {
			case err != nil:
				return findings{check.Warn("cannot ask about its rights: %v", err).Run("kubectl auth can-i --list, with the agent's kubeconfig")}
			case missing != "":
				return findings{check.Fail("may not %s", missing).Fix("%s", gate.GrantCommand())}
			}
			found := findings{check.OK("the rights of %s are granted", gate.Manifest)}
			switch gate.Name {
			case gates.Routes:
				found = append(found, d.checkRoutes(ctx, cluster)...)
			case gates.LoadBalancer:
				found = append(found, d.checkBalancer(ctx, cluster)...)
			case gates.Admission:
				found = append(found, d.checkAdmission(ctx, cluster)...)
			}
			return found
		})
	}
}

func (d *doctor) checkRoutes(ctx context.Context, cluster *apiServer) (found findings) {
	const check checkName = "Routes gate"
	inspector, ok := d.config.ProviderSettings.(provider.RouteInspector)
	if !ok {
		return findings{check.Skip("the %s provider cannot inspect its routes", d.config.Provider)}
	}
	list, err := cluster.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return findings{check.Warn("cannot list the Nodes: %v", err).Run("kubectl get nodes, with the agent's kubeconfig")}
	}
	nodes := make([]*v1.Node, len(list.Items))
	for i := range nodes {
		nodes[i] = &list.Items[i]
	}
	ip := d.config.NodeIP
	if !ip.IsValid() {
		ip = cluster.localIP
	}
	routing, err := inspector.InspectRoutes(gates.RoutesLocalNode(ctx, d.config, cluster.client, ip).Topology(nodes))
	if err != nil {
		return findings{check.Fail("%v", err).Run("ip route")}
	}

	// A Node gets its pod CIDRs only doOnce it is registered.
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
		return append(found, check.Fail("the agent is running, but the routes to %v are missing", routing.Missing).Fix(readTheLog))
	}
	return append(found, check.OK("routes to other nodes' pod CIDRs in place: %d; for the agent to add: %d", routing.Routed, len(routing.Missing)))
}

// maxServiceProblems bounds the problems of Services that get a finding each.
const maxServiceProblems = 10

func (d *doctor) checkBalancer(ctx context.Context, cluster *apiServer) findings {
	const check checkName = "LoadBalancer gate"
	found := judgeServices(ctx, check, cluster.client, d.config)
	if d.config.Kind.Capabilities.HostLocal && balancer.HostUsesIPVS() {
		found = append(found, check.Fail("this host has the link %s, so kube-proxy is in IPVS mode, in which publishing a node's address cuts the other nodes off from it", balancer.IPVSLink).
			Fix("turn the gate off, or change kube-proxy's mode to nftables or iptables and then run: ip link delete %s", balancer.IPVSLink))
	}
	return found
}

func judgeServices(ctx context.Context, check checkName, client balancer.Client, c *config.Config) findings {
	services, err := balancer.Inspect(ctx, client, c.NodeName, c.Namespace)
	if err != nil {
		return findings{check.Warn("cannot read the Nodes, Services and pods: %v", err).Run("kubectl get nodes,services --all-namespaces, with the agent's kubeconfig")}
	}
	writer := "no Ready node with the gate serves them all yet"
	if services.Writer != "" {
		writer = services.Writer + " writes those that no node mirrors"
	}
	found := findings{check.OK("%d of %d Services have an address; %s", services.Addressed, services.Services, writer)}
	for i, problem := range services.Problems {
		switch warning := check.Warn("%s", problem.Message); {
		case i == maxServiceProblems:
			return append(found, check.Warn("%d more troubles are left out", len(services.Problems)-i).Run("kubectl get services --all-namespaces"))
		case problem.Remedy != "":
			found = append(found, warning.Fix("%s", problem.Remedy))
		default:
			found = append(found, warning.Run("kubectl describe service --namespace %s %s", problem.Service.Namespace, problem.Service.Name))
		}
	}
	return found
}
