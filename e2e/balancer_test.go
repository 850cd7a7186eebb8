package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// The parts take turns in one control plane, and the first applies the manifest.
func TestLoadBalancerGate(t *testing.T) {
	t.Parallel()
	c := startBalancerCluster(t)
	if !t.Run("needs its manifest, which confines a node's writes", c.needsItsManifest) {
		return
	}
	t.Run("serves on hosts", func(t *testing.T) {
		// Each agent costs seconds to clear away, so these share three.
		hosts := c.newHosts(t, 3)
		b := balancedIn(hosts[0])
		hosts[0].Start()
		b.outlastsLostRights()
		b.Kubectl("delete", "services", "--all")
		hosts[1].Start()
		c.sharesOutPorts(b, hosts[:2])
		b.Kubectl("delete", "services", "--all")
		hosts[2].Start()
		c.publishesThroughOneWriter(b, hosts)
	})
	t.Run("mirrors into a remote cluster", c.mirrorsServices)
}

func (c balancerCluster) needsItsManifest(t *testing.T) {
	n := c.newHosts(t, 1)[0]
	n.RefusesToStart(1, "patch services/status", "kubectl apply -f deploy/kubernetes/load-balancer.yaml")
	runDoctor(n).has("FAIL LoadBalancer gate", "list, watch nodes", "load-balancer.yaml")
	applyBalancerManifest(n, "load-balancer.yaml")

	b := balancedIn(n)
	ours := b.create("ours", 80, func(s *v1.Service) { s.Annotations = map[string]string{"note": "kept"} })
	other := b.create("other", 80, func(s *v1.Service) { s.Spec.LoadBalancerClass = nil })
	config, err := c.Config(controlplane.Node(n.Name))
	expect.NoError(t, err)
	config.QPS = -1
	node, err := kubernetes.NewForConfig(config)
	expect.NoError(t, err)
	try := func(ctx context.Context, service *v1.Service, patch string) error {
		_, err := node.CoreV1().Services(n.Name).Patch(ctx, service.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}, "status")
		return err
	}
	const address = `{"status":{"loadBalancer":{"ingress":[{"ip":"127.0.0.1"}]}}}`
	expect.Eventually(t, "the role to apply", func(ctx context.Context) error { return try(ctx, ours, address) })
	for _, refused := range []struct {
		service *v1.Service
		patch   string
	}{
		{other, address},
		{other, `{"metadata":{"finalizers":["` + balancerFinalizer + `"]}}`},
		{ours, `{"metadata":{"finalizers":["example.com/hold"]}}`},
		{ours, `{"metadata":{"labels":{"a":"b"}}}`},
		{ours, `{"metadata":{"annotations":{"a":"b"}}}`},
		{ours, `{"metadata":{"annotations":{"note":null}}}`},
	} {
		var refusal error
		awaitTrue(t, "the policy to refuse "+refused.patch, func() bool {
			refusal = try(t.Context(), refused.service, refused.patch)
			return apierrors.IsForbidden(refusal)
		})
		expect.Contains(t, "the refusal", refusal.Error(), "denied request: vkubelet ")
	}
	runDoctor(n).has("warn LoadBalancer gate", "no agent has answered Service "+n.Name+"/ours")
}

func (c balancerCluster) publishesThroughOneWriter(b balanced, hosts []*harness.Node) {
	t, first, second, third := b.T, hosts[0], hosts[1], hosts[2]
	classless := b.create("classless", 80, func(s *v1.Service) { s.Spec.LoadBalancerClass = nil })
	foreign := b.create("foreign", 80, func(s *v1.Service) { s.Spec.LoadBalancerClass = new("example.com/other") })
	web := b.create("web", 80)
	expect.Equal(t, "an ingress", b.awaitStatus(web, "Published", "127.0.0.1", "127.0.0.2", "127.0.0.3").Status.LoadBalancer.Ingress[0],
		v1.LoadBalancerIngress{IP: "127.0.0.1", IPMode: new(v1.LoadBalancerIPModeVIP), Ports: []v1.PortStatus{{Port: 80, Protocol: v1.ProtocolTCP}}})

	local := b.create("local", 81, func(s *v1.Service) { s.Spec.ExternalTrafficPolicy = v1.ServiceExternalTrafficPolicyLocal })
	b.awaitStatus(local, "NoEndpoints")
	report := runDoctor(first).healthy()
	report.has("ok LoadBalancer gate", "1 of 2 Services have an address", first.Name+" writes")
	report.has("warn LoadBalancer gate", "/local has no address", "externalTrafficPolicy is Local")
	b.setEndpoints(local, third, second)
	b.awaitStatus(local, "Published", "127.0.0.2", "127.0.0.3")
	b.patch(local, `{"spec":{"type":"ClusterIP"}}`)
	b.await(local, "lose the condition", func(s *v1.Service) bool { return s.Spec.Type == v1.ServiceTypeClusterIP && hasNoBalancerMarks(s) })

	first.Kubectl("label", "node", third.Name, v1.LabelNodeExcludeBalancers+"=")
	b.awaitStatus(web, "Published", "127.0.0.1", "127.0.0.2")
	first.Crash()
	b.awaitStatus(web, "Published", "127.0.0.2")
	second.Stop()
	second.Env = append(second.Env, "VKUBELET_FEATURE_GATES=")
	second.Start()
	b.awaitStatus(web, "NoNodes")
	var writers []string
	awaitTrue(t, "the last write to be logged", func() bool {
		writers = c.writers(t, b.Name, web.Name)
		return slices.Contains(writers, third.Name)
	})
	expect.Equal(t, "who sent each write", writers, []string{first.Name, first.Name, second.Name, third.Name})
	for _, service := range []*v1.Service{classless, foreign} {
		expect.Equal(t, "who wrote to "+service.Name, c.writers(t, b.Name, service.Name), nil)
	}
}

func (c balancerCluster) sharesOutPorts(b balanced, hosts []*harness.Node) {
	t, both := b.T, []string{"127.0.0.1", "127.0.0.2"}
	older, holder := b.create("a-older", 81), b.create("b-holder", 80)
	b.awaitStatus(older, "Published", both...)
	b.awaitStatus(holder, "Published", both...)
	b.patch(older, `{"spec":{"ports":[{"port":80}]}}`)
	b.awaitStatus(older, "PortInUse")
	b.awaitWarning(older, "PortInUse", "port 80/TCP is in use by Service "+b.Name+"/b-holder")

	// A new agent finds nothing to write, as the next Service shows by being served.
	hosts[0].Stop()
	hosts[0].Start()
	b.awaitStatus(b.create("udp", 80, func(s *v1.Service) { s.Spec.Ports[0].Protocol = v1.ProtocolUDP }), "Published", both...)
	expect.Equal(t, "who wrote to the holder", c.writers(t, b.Name, holder.Name), []string{hosts[0].Name})
	b.remove(holder)
	b.awaitStatus(older, "Published", both...)
	var warnings int32
	for _, v := range b.Events.Latest() {
		if v.Object.Reason == "PortInUse" {
			warnings += v.Object.Count
		}
	}
	expect.Equal(t, "warnings of the clash", warnings, 1)

	kubeletPort := hosts[1].Object().Status.DaemonEndpoints.KubeletEndpoint.Port
	greedy := b.create("greedy", kubeletPort, func(s *v1.Service) { s.Spec.AllocateLoadBalancerNodePorts = new(false) })
	b.awaitStatus(greedy, "AddressLeftOut", "127.0.0.1")
	b.awaitWarning(greedy, "AddressLeftOut", fmt.Sprintf("port %d/TCP of 127.0.0.2 is kept for the kubelet API", kubeletPort))

	pinned := b.create("pinned", 82, func(s *v1.Service) { s.Spec.LoadBalancerIP = "127.0.0.9" })
	b.awaitWarning(pinned, "UnknownAddress", `spec.loadBalancerIP "127.0.0.9"`)
	b.patch(pinned, `{"spec":{"loadBalancerIP":"127.0.0.2"}}`)
	b.awaitStatus(pinned, "Published", "127.0.0.2")

	// Only the pod's own agent can know of this clash, and it is not the writer.
	pod := hosts[1].Pod("listener", harness.Idle)
	harness.MainOf(pod).Ports = []v1.ContainerPort{{ContainerPort: 82}}
	hosts[1].Run(pod)
	diverted := fmt.Sprintf("port 82/TCP of node %[1]s from pod %[1]s/listener", hosts[1].Name)
	b.awaitWarning(pinned, "PodPortDiverted", diverted)
	runDoctor(hosts[1]).has("warn LoadBalancer gate", "/pinned", diverted)
}

func (b balanced) outlastsLostRights() {
	t, n := b.T, b.Node
	b.awaitStatus(b.create("before", 80), "Published", "127.0.0.1")
	n.Kubectl("delete", "clusterrolebinding", "vkubelet-load-balancer")
	awaitTrue(t, "the rights to end", func() bool {
		return harness.Execute(t, n.Command("auth", "can-i", "list", "nodes", "--as=system:node:"+n.Name, "--as-group=system:nodes")).Code != 0
	})
	during := b.create("during", 81)
	const complaint = "the LoadBalancer gate cannot list nodes"
	n.AwaitLog(complaint)
	n.Run(n.Pod("web", harness.Idle))
	applyBalancerManifest(n, "load-balancer.yaml")
	b.awaitStatus(during, "Published", "127.0.0.1")
	expect.Equal(t, "complaints", strings.Count(n.AgentLog(), complaint), 1)
}
