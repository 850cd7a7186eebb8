package hosts

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// balancer is a Service of type LoadBalancer in front of one pod.
type balancer struct {
	*v1.Service
	backend server
}

// balance takes a port at which nothing listens on any host, so only kube-proxy can make it answer.
func (s server) balance(port int32, policy v1.ServiceExternalTrafficPolicy) balancer {
	s.host.T.Helper()
	return balancer{s.expose(strings.ToLower(string(policy)), v1.ServiceSpec{
		Type: v1.ServiceTypeLoadBalancer, LoadBalancerClass: new("virtual-kubelet.io/vkubelet"), ExternalTrafficPolicy: policy,
		Ports: []v1.ServicePort{{Port: port, TargetPort: intstr.FromInt32(80)}},
	}), s}
}

func (b balancer) version() string {
	h := b.backend.host
	h.T.Helper()
	service, err := h.Admin.CoreV1().Services(b.Namespace).Get(h.T.Context(), b.Name, metav1.GetOptions{})
	expect.NoError(h.T, err)
	return service.ResourceVersion
}

// awaitServed waits until the status has the addresses of just these hosts, and each leads
// to the pod. It returns the address that the pod saw for each.
func (b balancer) awaitServed(from client, hosts ...host) (seen []string) {
	t, services := b.backend.host.T, b.backend.host.Admin.CoreV1().Services(b.Namespace)
	t.Helper()
	var want []string
	for _, h := range hosts {
		want = append(want, h.address(ipv4), h.address(ipv6))
	}
	expect.Eventually(t, "the addresses of Service "+b.Name, func(ctx context.Context) error {
		service, err := services.Get(ctx, b.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		var published []string
		for _, ingress := range service.Status.LoadBalancer.Ingress {
			published = append(published, ingress.IP)
		}
		if err := sameSet(published, want); err != nil {
			return fmt.Errorf("%w, with the conditions %v", err, service.Status.Conditions)
		}
		return nil
	})
	for _, address := range want {
		seen = append(seen, awaitAnswer(t, from, net.JoinHostPort(address, fmt.Sprint(b.Spec.Ports[0].Port)), b.backend.Name))
	}
	return seen
}

func TestLoadBalancer(t *testing.T) {
	const gates = "Routes=true,LoadBalancer=true,Admission=true" // The third must not get in the way.
	outsider := plugIn(t, 30)
	hosts := []host{newHost(t, 31, gates), newHost(t, 32, gates), newHost(t, 33, gates)}
	// Of the Ready nodes, the first by name writes the status.
	slices.SortFunc(hosts, func(a, b host) int { return strings.Compare(a.Name, b.Name) })
	writer, other, home := hosts[0], hosts[1], hosts[2]
	home.grant("load-balancer.yaml")
	home.grant("admission.yaml")
	home.grant("routes.yaml")
	boot(hosts...)
	pod := home.runServer()

	t.Log("every node's addresses are published, and lead to the pod")
	anywhere := pod.balance(8080, v1.ServiceExternalTrafficPolicyCluster)
	local := pod.balance(8081, v1.ServiceExternalTrafficPolicyLocal)
	anywhere.awaitServed(outsider, writer, other, home)

	t.Log("under the policy Local only the pod's node is, and the pod sees the client")
	expect.Equal(t, "the pod sees", local.awaitServed(outsider, home), []string{outsider.address(ipv4), outsider.address(ipv6)})
	home.passesDoctor("LoadBalancer")

	t.Log("an agent's restart changes no Service")
	before := []string{anywhere.version(), local.version()}
	home.Stop()
	home.Start()
	home.passesDoctor("LoadBalancer")
	expect.Equal(t, "the Services' versions", []string{anywhere.version(), local.version()}, before)

	t.Log("a lost node's addresses go and come back, whether or not it is the writer")
	other.Crash()
	anywhere.awaitServed(outsider, writer, home)
	other.Start()
	writer.Crash()
	anywhere.awaitServed(outsider, other, home)
	writer.Start()
	anywhere.awaitServed(outsider, writer, other, home)

	t.Log("a deleted Node's addresses go, likewise")
	other.leave()
	anywhere.awaitServed(outsider, writer, home)
	writer.leave()
	anywhere.awaitServed(outsider, home)

	t.Log("with the link of kube-proxy's IPVS mode, a new Service is refused and the doctor fails")
	home.ip("link add kube-ipvs0 type bridge")
	late := pod.expose("late", v1.ServiceSpec{Type: v1.ServiceTypeLoadBalancer, LoadBalancerClass: anywhere.Spec.LoadBalancerClass, Ports: []v1.ServicePort{{Port: 8082}}})
	home.Kubectl("wait", "--namespace="+late.Namespace, "service/late", "--for=jsonpath={.status.conditions[0].reason}=IPVSMode")
	home.awaitDoctor("name the link", func(report harness.Outcome) bool {
		return report.Code == 1 && strings.Contains(report.Stdout, "ip link delete kube-ipvs0")
	})
	anywhere.awaitServed(outsider, home)
}
