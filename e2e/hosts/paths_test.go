package hosts

import (
	"fmt"
	"net"
	"os/exec"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

func (h host) port(f family, number int32) string {
	return net.JoinHostPort(h.address(f), fmt.Sprint(number))
}

// TestRoutedPaths has a node whose first address is of IPv6, and one whose first is of IPv4.
func TestRoutedPaths(t *testing.T) {
	const gates, hostPort = "Routes=true", 8080
	// The API server and the test call an agent at its first address.
	onMachine := func(verb string) {
		harness.Succeed(t, exec.Command("ip", "address", verb, ipv6.address(1).String(), "dev", machine.Link, "nodad"))
	}
	onMachine("add")
	t.Cleanup(func() { onMachine("delete") })
	outsider := newOutsider(t, 40)
	a, b := newHost(t, 41, gates), newHost(t, 42, gates)
	b.Env = append(b.Env, "VKUBELET_NODE_IP="+b.address(ipv6), "VKUBELET_NODE_SECOND_IP="+b.address(ipv4))
	a.grant("routes.yaml")
	boot(a, b)
	onA, onB := a.runServer(), b.runServer(v1.ContainerPort{ContainerPort: 80, HostPort: hostPort})

	t.Log("a pod's first address is of its node's first family")
	expect.Equal(t, "the pod's addresses", onB.Status.PodIPs, []v1.PodIP{{IP: onB.address(ipv6)}, {IP: onB.address(ipv4)}})
	expect.Equal(t, "its host's", onB.Status.HostIPs, []v1.HostIP{{IP: b.address(ipv6)}, {IP: b.address(ipv4)}})
	expect.Equal(t, "the other pod's", onA.Status.PodIPs, []v1.PodIP{{IP: onA.address(ipv4)}, {IP: onA.address(ipv6)}})

	t.Log("each way to a pod of another node works")
	meet(t, onA, onB)
	service := onB.expose("web", v1.ServiceSpec{Type: v1.ServiceTypeNodePort, Ports: []v1.ServicePort{{Port: 80}}})
	nodePort := service.Spec.Ports[0].NodePort
	for _, f := range families() {
		for _, way := range []struct {
			name         string
			from         client
			target, seen string
		}{
			{"a host to the pod", a.station, web(onB.address(f)), a.address(f)},
			{"a host to the Service", a.station, web(service.Spec.ClusterIPs[f]), a.address(f)},
			{"an outsider to the other node's node port", outsider, a.port(f, nodePort), a.address(f)},
			{"a pod to its own node's node port", onA, a.port(f, nodePort), a.address(f)},
			{"an outsider to the host port", outsider, b.port(f, hostPort), outsider.address(f)},
			{"a pod to the host port", onA, b.port(f, hostPort), a.address(f)},
		} {
			expect.Equal(t, "from "+way.name+", the pod sees", awaitAnswer(t, way.from, way.target, onB.Name), way.seen)
		}
	}

	t.Log("a Node that is deleted under its agent comes back with other ranges, and is routed to")
	b.Delete(onB.Pod)
	b.AwaitGone(onB.Pod)
	old := b.AwaitNode("exist", func(*v1.Node) bool { return true })
	expect.NoError(t, b.Admin.CoreV1().Nodes().Delete(t.Context(), b.Name, metav1.DeleteOptions{}))
	b.AwaitNode("have other ranges", func(node *v1.Node) bool { return node.Spec.PodCIDR != "" && node.Spec.PodCIDR != old.Spec.PodCIDR })
	b.awaitNetworkUnavailable(v1.ConditionFalse)
	a.awaitRoutes(b.podRoutes())
	b.awaitRoutes(a.podRoutes())
	meet(t, onA, b.runServer())

	t.Log("turning the gate off takes away the routes, and even a condition that is True")
	b.ip("address delete %s dev eth0", ipv6.address(b.number))
	b.awaitNetworkUnavailable(v1.ConditionTrue)
	b.Stop()
	b.ip("address add %s dev eth0", ipv6.address(b.number))
	b.Env = append(b.Env, "VKUBELET_FEATURE_GATES=Routes=false")
	b.Start()
	b.awaitRoutes()
	b.AwaitNode("lose the condition", func(node *v1.Node) bool {
		return harness.NodeCondition(node, v1.NodeNetworkUnavailable).Status == ""
	})
}
