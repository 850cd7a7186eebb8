package balancer

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func equal[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// cluster holds whole objects, which reach the decisions trimmed as the watches trim them.
type cluster struct {
	nodes    []*v1.Node
	services []*v1.Service
	slices   []*discoveryv1.EndpointSlice
	ipvs     bool
	created  int64
}

func (c *cluster) host(name string, addresses ...string) *v1.Node {
	node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: NodeLabels(false, "")}}
	node.Status.DaemonEndpoints.KubeletEndpoint.Port = 10251
	for _, address := range addresses {
		node.Status.Addresses = append(node.Status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: address})
	}
	c.nodes = append(c.nodes, node)
	return setReady(node, true)
}

func (c *cluster) remote(name string) *v1.Node {
	node := c.host(name, "10.9.9.9")
	node.Labels = NodeLabels(true, "")
	return node
}

func setReady(node *v1.Node, ready bool) *v1.Node {
	node.Status.Conditions = []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionUnknown}}
	if ready {
		node.Status.Conditions[0].Status = v1.ConditionTrue
	}
	return node
}

// service is younger than all before it.
func (c *cluster) service(name string, ports ...int32) *v1.Service {
	c.created++
	service := &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, CreationTimestamp: metav1.NewTime(time.Unix(c.created, 0))},
		Spec:       v1.ServiceSpec{Type: v1.ServiceTypeLoadBalancer, LoadBalancerClass: new(Class), IPFamilies: []v1.IPFamily{v1.IPv4Protocol}},
	}
	c.services = append(c.services, service)
	return setPorts(service, ports...)
}

func setPorts(service *v1.Service, ports ...int32) *v1.Service {
	service.Spec.Ports = nil
	for _, number := range ports {
		service.Spec.Ports = append(service.Spec.Ports, v1.ServicePort{Port: number, Protocol: v1.ProtocolTCP})
	}
	return service
}

func local(service *v1.Service) *v1.Service {
	service.Spec.ExternalTrafficPolicy = v1.ServiceExternalTrafficPolicyLocal
	return service
}

// pod adds an IPv4 endpoint that is ready, starting or draining.
func (c *cluster) pod(service *v1.Service, node, state string) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Namespace: service.Namespace, Labels: map[string]string{discoveryv1.LabelServiceName: service.Name}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints: []discoveryv1.Endpoint{{NodeName: &node, Conditions: discoveryv1.EndpointConditions{
			Ready: new(state == "ready"), Serving: new(state != "starting"), Terminating: new(state == "draining"),
		}}},
	}
	c.slices = append(c.slices, slice)
	return slice
}

func mapped[T, K any](all []T, f func(T) K) (kept []K) {
	for _, one := range all {
		kept = append(kept, f(one))
	}
	return kept
}

func (c *cluster) view() view {
	v := newView(mapped(c.nodes, trimNode), mapped(c.services, func(s *v1.Service) *v1.Service { return trimService(s.DeepCopy()) }), mapped(c.slices, trimSlice))
	v.ipvs = c.ipvs
	return v
}

// step carries out the first step that is left, in the order of c.services, and reports whether there was one.
func (c *cluster) step() bool {
	p := c.view().plan()
	for _, service := range c.services {
		if s, found := p[keyOf(service)]; found && !s.needsBackend() && !s.done() {
			*service = *s.result()
			return true
		}
	}
	return false
}

func (c *cluster) settle(t *testing.T) {
	t.Helper()
	for writes := 0; c.step(); writes++ {
		if writes > 4*len(c.services) {
			t.Fatalf("the writes do not end: %v", mapped(c.services, summary))
		}
	}
}

func addressesOf(service *v1.Service) []string {
	return mapped(service.Status.LoadBalancer.Ingress, func(at v1.LoadBalancerIngress) string { return at.IP })
}

// summary is the name, the reason, any claim, and the addresses or else the warning.
func summary(service *v1.Service) string {
	condition := conditionOf(service)
	words := slices.Concat([]string{service.Name, condition.Reason, claimOf(service)}, addressesOf(service))
	if r := reason(condition.Reason); r == portInUse || r == addressLeftOut {
		words = append(words, fmt.Sprintf("(%s)", condition.Message))
	}
	return strings.Join(strings.Fields(strings.Join(words, " ")), " ")
}
