package upgrade

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// The first release kept the ports of a Service with no address only in its condition's message.
func TestServiceWithNoAddressKeepsItsPort(t *testing.T) {
	n := newNode(t, hostProcesses)
	n.Kubectl("apply", "--namespace=", "--validate=false", "--filename=../../deploy/kubernetes/load-balancer.yaml")
	n.Env = append(n.Env, "VKUBELET_FEATURE_GATES=LoadBalancer=true")
	n.install(setup.binaries[tools.Releases()[0]])
	n.Start()

	history := harness.Record(t, n.Admin, &v1.Service{}, "services", n.Name, "")
	await := func(name, reason string) {
		t.Helper()
		history.Await(t, "Service "+name+" to be "+reason, func(v harness.Version[*v1.Service]) bool {
			conditions := v.Object.Status.Conditions
			return v.Object.Name == name && len(conditions) == 1 && conditions[0].Reason == reason
		})
	}
	// With the policy Local and no pods, a Service holds its port and gets no address.
	create := func(name string, port int32) {
		t.Helper()
		_, err := n.Admin.CoreV1().Services(n.Name).Create(t.Context(), &v1.Service{ObjectMeta: harness.Named(name), Spec: v1.ServiceSpec{
			Type: v1.ServiceTypeLoadBalancer, LoadBalancerClass: new("virtual-kubelet.io/vkubelet"),
			ExternalTrafficPolicy: v1.ServiceExternalTrafficPolicyLocal, Ports: []v1.ServicePort{{Port: port}},
		}}, metav1.CreateOptions{})
		expect.NoError(t, err)
		await(name, "NoEndpoints")
	}
	askForPort80 := func(name string) {
		t.Helper()
		n.Kubectl("patch", "service", name, "--type=merge", `--patch={"spec":{"ports":[{"port":80}]}}`)
		await(name, "PortInUse")
	}
	create("a-asks-before", 81)
	create("b-asks-after", 82)
	create("c-holder", 80)
	askForPort80("a-asks-before")

	n.Stop()
	n.install(n.today)
	n.Start()
	history.Await(t, "the holder's ports to be recorded", func(v harness.Version[*v1.Service]) bool {
		conditions := v.Object.Status.Conditions
		return v.Object.Name == "c-holder" && len(conditions) == 1 && conditions[0].ObservedGeneration != 0
	})
	askForPort80("b-asks-after")
	expect.Equal(t, "the reasons", n.Kubectl("get", "services", "--output=jsonpath={.items[*].status.conditions[*].reason}"), "PortInUse PortInUse NoEndpoints")
}
