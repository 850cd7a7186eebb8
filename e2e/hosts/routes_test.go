package hosts

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func (h host) awaitNetworkUnavailable(status v1.ConditionStatus) v1.NodeCondition {
	h.T.Helper()
	return harness.NodeCondition(h.AwaitNode("have NetworkUnavailable="+string(status), func(node *v1.Node) bool {
		return harness.NodeCondition(node, v1.NodeNetworkUnavailable).Status == status
	}), v1.NodeNetworkUnavailable)
}

func (s *station) changeRoutes(verb string, routes []string) {
	s.t.Helper()
	for _, route := range routes {
		s.ip("route %s %s", verb, route)
	}
}

func TestRoutes(t *testing.T) {
	const gates = "Routes=true"
	outsider := newOutsider(t, 10)
	a, b, c := newHost(t, 11, gates), newHost(t, 12, gates), newHost(t, 13, gates)

	t.Log("the gate needs its manifest, and no other")
	a.Kubectl("delete", "--namespace=", "--ignore-not-found", manifest("routes.yaml"), manifest("load-balancer.yaml"), manifest("admission.yaml"))
	const remedy = "kubectl apply -f deploy/kubernetes/routes.yaml"
	a.awaitDoctor("miss the rights", func(report harness.Outcome) bool { return strings.Contains(report.Stdout, remedy) })
	a.RefusesToStart(1, remedy)
	a.grant("routes.yaml")

	t.Log("two nodes route to each other, and to a third that comes later")
	// These lie in the cluster's range, like the agent's own.
	foreign := []string{"10.244.200.0/24 via " + outsider.address(ipv4), "fd00:244:0:c8::/64 via " + outsider.address(ipv6)}
	a.changeRoutes("add", foreign)
	boot(a, b)
	a.awaitRoutes(foreign, b.podRoutes())
	b.awaitRoutes(a.podRoutes())
	onA, onB := a.runServer(), b.runServer()
	boot(c)
	a.awaitRoutes(foreign, b.podRoutes(), c.podRoutes())
	b.awaitRoutes(a.podRoutes(), c.podRoutes())
	c.awaitRoutes(a.podRoutes(), b.podRoutes())
	for _, h := range []host{a, b, c} {
		h.awaitNetworkUnavailable(v1.ConditionFalse)
	}
	a.passesDoctor("Routes")
	for _, line := range []string{"vkubelet_network_available 1", `vkubelet_routes{state="routed"} 4`, `vkubelet_routes{state="unrouted"} 0`} {
		expect.Contains(t, "the metrics", a.get(metricsAddress+"/metrics"), line+"\n")
	}

	t.Log("pods see each other's own addresses, and an outsider sees their node's")
	meet(t, onA, onB)
	service := onB.expose("web", v1.ServiceSpec{Ports: []v1.ServicePort{{Port: 80}}})
	for _, f := range families() {
		expect.Equal(t, "through a Service, the pod sees", awaitAnswer(t, onA, web(service.Spec.ClusterIPs[f]), onB.Name), onA.address(f))
		expect.Equal(t, "the outsider sees", awaitAnswer(t, onA, web(outsider.address(f)), outsiderName), a.address(f))
	}

	t.Log("deleted routes come back")
	a.changeRoutes("delete", b.podRoutes())
	a.awaitRoutes(foreign, b.podRoutes(), c.podRoutes())

	t.Log("a node that cannot be routed to says so, until it can")
	c.ip("address delete %s dev eth0", ipv6.address(c.number))
	expect.Contains(t, "the condition", c.awaitNetworkUnavailable(v1.ConditionTrue).Message, c.address(ipv6))
	expect.Contains(t, "the metrics", c.get(metricsAddress+"/metrics"), "vkubelet_network_available 0\n")
	c.ip("address add %s dev eth0", ipv6.address(c.number))
	c.awaitNetworkUnavailable(v1.ConditionFalse)
	c.awaitRoutes(a.podRoutes(), b.podRoutes())

	t.Log("traffic flows while the agents are down")
	a.Stop()
	b.Crash()
	meet(t, onA, onB)

	t.Log("a new address is followed, by an agent that runs and by one that was down")
	b.renumber(22)
	b.configureAddresses()
	b.Start()
	c.awaitRoutes(a.podRoutes(), b.podRoutes())
	b.awaitRoutes(a.podRoutes(), c.podRoutes())
	a.Start()
	a.awaitRoutes(foreign, b.podRoutes(), c.podRoutes())
	meet(t, onA, onB)

	t.Log("the routes to a deleted Node go")
	c.leave()
	a.awaitRoutes(foreign, b.podRoutes())
	b.awaitRoutes(a.podRoutes())

	t.Log("a reset leaves only the foreign routes")
	a.Delete(onA.Pod)
	a.AwaitGone(onA.Pod)
	a.Stop()
	expect.NoError(t, sameSet(a.routes(), foreign, b.podRoutes()))
	a.reset()
	expect.NoError(t, sameSet(a.routes(), foreign))
}
