package doctor

import (
	"context"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/gates"
	"github.com/vkubelet/vkubelet/kube/balancer"
	"github.com/vkubelet/vkubelet/kube/diagnose"
	"github.com/vkubelet/vkubelet/provider"
)

func (d *doctor) checkGates(ctx context.Context, cluster *diagnose.Cluster) {
	if d.lacks([]string{config.GatesVariable}, "feature gates") {
		return
	}
	for _, gate := range gates.Enabled(d.config) {
		check := diagnose.Check(gate.Name + " gate")
		d.run(ctx, check, func(ctx context.Context) findings {
			missing, err := gate.MissingRights(ctx, cluster.Client())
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

func (d *doctor) checkRoutes(ctx context.Context, cluster *diagnose.Cluster) (found findings) {
	const check diagnose.Check = "Routes gate"
	inspector, ok := d.config.ProviderSettings.(provider.RouteInspector)
	if !ok {
		return findings{check.Skip("the %s provider cannot inspect its routes", d.config.Provider)}
	}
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
	routing, err := inspector.InspectRoutes(gates.RoutesLocalNode(ctx, d.config, cluster.Client(), ip).Topology(nodes))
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

func (d *doctor) checkBalancer(ctx context.Context, cluster *diagnose.Cluster) findings {
	const check diagnose.Check = "LoadBalancer gate"
	found := balancer.Inspect(ctx, cluster.Client(), check, d.config.NodeName, d.config.Namespace)
	if d.config.Kind.Capabilities.HostLocal {
		found = append(found, balancer.InspectHost(check)...)
	}
	return found
}

func (d *doctor) checkAdmission(ctx context.Context, cluster *diagnose.Cluster) findings {
	const port diagnose.Check = "admission port"
	if d.config.Loader.Failed(config.AdmissionPortVariable) {
		return findings{port.Skip("%s has to be put right first", config.AdmissionPortVariable)}
	}
	found := findings{d.judgePort(ctx, port, d.config.ListenOn(d.config.AdmissionPort), config.AdmissionPortVariable, "VKUBELET_LISTEN_ADDRESS")}
	return append(found, gates.WebhookScope(d.config).Diagnose(ctx, cluster.Client(), d.agentRuns())...)
}
