package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/metricsserver"
	"github.com/vkubelet/vkubelet/e2e/relay"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

const (
	ownPort    = 10250
	ownPortEnv = "KUBELET_PORT=10250"
)

func TestKubectlWorksOnANodeBehindNAT(t *testing.T) {
	t.Parallel()
	n := node{site.NewContainerNode(t, ownPortEnv)}
	n.Start()
	record, gatewayPod := servingGateway(t)
	expect.Equal(t, "the host reaches its own kubelet API", connects(t, n.Netns, n.NAT.IP, ownPort), true)
	expect.Equal(t, "home connects inward", connects(t, "", n.NAT.IP, ownPort), false)
	expect.Equal(t, "the host reaches the gateway's Service", connects(t, n.Netns, record.Address.String(), record.LinkPort), false)
	expect.Equal(t, "the host reaches the gateway's pod", connects(t, n.Netns, gatewayPod.Status.PodIP, record.LinkPort), false)
	expect.Equal(t, "the Node's addresses", n.Object().Status.Addresses, []v1.NodeAddress{
		{Type: v1.NodeInternalIP, Address: record.Address.String()}, {Type: v1.NodeInternalIP, Address: n.NAT.IP},
	})

	pod := n.Run(n.webPod("web", 8080))
	expect.Equal(t, "hostIP", pod.Status.HostIP, n.NAT.IP)
	expect.Equal(t, "hostIPs", pod.Status.HostIPs, []v1.HostIP{{IP: n.NAT.IP}})
	expect.Equal(t, "the pod has an address", pod.Status.PodIP != "", true)

	harness.Follow(t, n.Command("logs", "--follow", pod.Name)).Await(t, "serving\n")
	harness.Converse(t, n.Command("exec", "--stdin", pod.Name, "--", "sh", "-c", harness.EchoScript))
	expect.Equal(t, "the exit code of an exec", n.exec(pod, "exit 7").Code, 7)
	awaitAnswers(t, harness.Forwarded(t, n.Command("port-forward", pod.Name, ":8080")), "web")
	expect.Eventually(t, "the figures for kubectl top", func(ctx context.Context) error {
		figures, err := n.Admin.CoreV1().RESTClient().Get().Resource("nodes").Name(n.Name).SubResource("proxy", "metrics", "resource").DoRaw(ctx)
		if err == nil && !strings.Contains(string(figures), fmt.Sprintf(`pod_memory_working_set_bytes{namespace=%q,pod="web"}`, n.Name)) {
			return fmt.Errorf("none for the pod:\n%s", figures)
		}
		return err
	})

	status, _ := harness.Request(t, n.Anonymous(), "GET", "/pods")
	expect.Equal(t, "the status for a stranger at the gateway's port", status, 401)
}

func TestKubectlTopShowsANodeBehindNAT(t *testing.T) {
	if metricsServer == "" {
		t.Skip("make test-monitoring runs it")
	}
	n := node{site.NewContainerNode(t)}
	n.Start()
	n.Run(n.webPod("web", 8080))
	metricsserver.Start(n.Node.Node, metricsServer)
	// While the API is registered and not served, kubectl complains in the other tests.
	defer n.Kubectl("delete", "apiservice", "v1beta1.metrics.k8s.io")

	host, pod := metricsserver.Top(n.Node.Node, "node", n.Name), metricsserver.Top(n.Node.Node, "pod", "web")
	expect.Equal(t, "the node uses CPU", host.MilliCPU > 0, true)
	expect.Equal(t, "the node uses more memory than its pod", host.Memory > pod.Memory, true)
}

func TestLinkToAURL(t *testing.T) {
	long(t)
	t.Parallel()
	n := node{site.NewContainerNode(t)}
	record, _ := servingGateway(t)
	listener, err := net.Listen("tcp", machine.IP+":0")
	expect.NoError(t, err)
	defer listener.Close()
	balancer := relay.Start(listener, hostPort(record.Address.String(), record.LinkPort))
	expect.NoError(t, n.NAT.Allow(machine.IP, fmt.Sprint(harness.PortOf(listener))))
	n.Env = append(n.Env, "VKUBELET_GATEWAY_URL=https://"+balancer.Address)
	n.Start()
	pod := n.Run(n.webPod("web", 8080))
	n.awaitWebLogs(pod)

	balancer.Cut()
	expect.Eventually(t, "the link to end with the URL", func(context.Context) error {
		if balancer.Refused.Load() < 2 {
			return errors.New("the agent does not try it again")
		}
		return nil
	})
	expect.Equal(t, "kubectl logs works by another way", harness.Execute(t, n.Command("logs", pod.Name)).Code == 0, false)
	balancer.Restore()
	n.awaitWebLogs(pod)
}

// expectDirectPath holds a node whose router lets the API server in to its own address and port.
func (n node) expectDirectPath(record gateway.Record) {
	n.T.Helper()
	object := n.AwaitNode("have its own port", func(node *v1.Node) bool { return kubeletPort(node) == ownPort })
	expect.Equal(n.T, "the Node's first address", object.Status.Addresses[0].Address, n.NAT.IP)
	for _, address := range object.Status.Addresses {
		expect.Lacks(n.T, "an address of the Node", address.Address, record.Address.String())
	}
	expect.Contains(n.T, "the logs", n.Fetch("/containerLogs/"+n.Name+"/web/main"), "serving")
}

func TestNodeKeepsItsDirectPath(t *testing.T) {
	long(t)
	t.Parallel()
	n := node{site.NewContainerNode(t, ownPortEnv, "VKUBELET_GATEWAY_KUBELET_API=false", "VKUBELET_GATEWAY_HOST_PODS=true")}
	expect.NoError(t, n.NAT.Allow(n.NAT.IP, fmt.Sprint(ownPort)))
	n.Node.Node.Start() // This API server would look up the Node's host name.
	n.serveWeb()
	record, _ := servingGateway(t)
	n.expectDirectPath(record)
}

func TestTurningTheGatewayOff(t *testing.T) {
	long(t)
	t.Parallel()
	n := startShop(t, ownPortEnv)
	pod, service := n.serveWeb()
	record, _ := servingGateway(t)
	port := kubeletPort(n.Object())
	expect.Equal(t, "the pod's address", n.Get(pod).Status.PodIP, "")

	n.Stop()
	n.Env = append(n.Env, "VKUBELET_GATEWAY=false", "VKUBELET_GATEWAY_HOST_PODS=false")
	expect.NoError(t, n.NAT.Allow(n.NAT.IP, fmt.Sprint(ownPort)))
	n.Node.Node.Start()
	n.expectDirectPath(record)
	n.AwaitNode("lose the gateway's marks", func(node *v1.Node) bool {
		return !strings.Contains(fmt.Sprint(node.Labels, node.Annotations), "virtual-kubelet.io/gateway")
	})
	pod = n.Await(pod, "have an address", func(pod *v1.Pod) bool { return pod.Status.PodIP != "" })
	expect.Equal(t, "the pod restarted", harness.Restarted(pod), false)
	n.awaitNoSlices(service)
	expect.Eventually(t, "the gateway to give up the port", func(ctx context.Context) error {
		own, err := n.Admin.CoreV1().Services(gateway.DefaultNamespace).Get(ctx, gateway.Name, metav1.GetOptions{})
		if err == nil && slices.ContainsFunc(own.Spec.Ports, func(p v1.ServicePort) bool { return p.Port == port }) {
			return errors.New("its Service has it")
		}
		return err
	})
}
