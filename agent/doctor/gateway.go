package doctor

import (
	"context"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/link"
)

const (
	checkGateway     checkName = "gateway"
	checkLink        checkName = "gateway link"
	checkPodAddress  checkName = "pod addresses"
	checkNodeAddress checkName = "node address"

	fixGatewayRoute = "run kube-proxy beside the API server, or give the gateway a VKUBELET_GATEWAY_ADDRESS that the API server reaches " +
		"and that leads to the ports of its Service"
)

// gatewayProbe is what was learnt of the gateway, and from it.
type gatewayProbe struct {
	// record is zero if none could be read.
	record  gateway.Record
	welcome gateway.Welcome
	err     error
}

// checkGateway returns nil unless the gateway has answered.
func (d *doctor) checkGateway(cluster *apiServer, who identity) *gatewayProbe {
	c := d.config
	if !c.Gateway || d.skipIfWrong([]string{"VKUBELET_GATEWAY_URL", "VKUBELET_GATEWAY_NAMESPACE"}, checkGateway) {
		return nil
	}
	probe := examine(d, checkGateway, func(ctx context.Context) (*gatewayProbe, findings) {
		var p gatewayProbe
		p.record, p.welcome, p.err = link.Probe(ctx, cluster.client, c.GatewayLink(), c.NodeNames()[0])
		return &p, p.judge(c.NodeNames())
	})
	if probe == nil || probe.record.Key == "" {
		return nil
	}
	d.run(checkPermission, func(ctx context.Context) findings { return cluster.judgePortForward(ctx, who, c) })
	d.report(judgeHostPods(c)...)
	if probe.err != nil {
		return nil
	}
	return probe
}

func (p gatewayProbe) judge(nodes []string) findings {
	const otherwise = "let these credentials list Services; else read the gateway's log"
	if p.record.Key == "" {
		return findings{checkGateway.FailWith(p.err, otherwise)}
	}
	placed := checkGateway.OK("its pod %s, on %s, has published the address %s", p.record.Pod, p.record.Node, p.record.Address)
	if slices.Contains(nodes, p.record.Node) {
		placed = checkGateway.Fail("its pod %s runs on %s, which needs the gateway itself", p.record.Pod, p.record.Node).
			Fix("give its Deployment the node affinity of deploy/kubernetes/gateway.yaml, and delete that pod")
	}
	if p.err != nil {
		return findings{placed, checkGateway.FailWith(p.err, "read the gateway's log")}
	}
	return findings{placed, checkGateway.OK("it answers, with the key that its Service names")}
}

// judgePortForward checks that the credentials open the way to the gateway, and to no other pod.
func (c *apiServer) judgePortForward(ctx context.Context, who identity, settings *config.Config) (found findings) {
	right := kube.Right{Verbs: []string{"get", "create"}, Resource: "pods", Subresource: "portforward", Namespace: settings.GatewayNamespace}
	if needed := (rule{Right: right}); settings.GatewayURL == "" {
		found = append(found, c.review(ctx, needed, func(denied []string) string { return needed.grant(who, denied) }))
	}
	// Rights can be asked about only one namespace at a time, so these stand for the rest.
	for _, right.Namespace = range []string{metav1.NamespaceAll, metav1.NamespaceSystem, metav1.NamespaceDefault, settings.Namespace} {
		if right.Namespace == settings.GatewayNamespace {
			continue
		}
		if denied, err := c.client.Denied(ctx, right); err == nil && len(denied.Verbs) < len(right.Verbs) {
			where := "the namespace " + right.Namespace
			if right.Namespace == metav1.NamespaceAll {
				where = "every namespace"
			}
			return append(found, checkPermission.Warn("these credentials may port-forward to the pods of %s, which the agent does not need", where).
				Fix("grant pods/portforward only in %s, as deploy/kubernetes/gateway.yaml does", settings.GatewayNamespace))
		}
	}
	// A node's own credentials cannot see these.
	others, err := c.client.CoreV1().Pods(settings.GatewayNamespace).List(ctx, metav1.ListOptions{LabelSelector: "app.kubernetes.io/name!=" + gateway.Name, Limit: 1})
	if err == nil && len(others.Items) > 0 {
		found = append(found, checkPermission.Warn("nodes may port-forward to %s, which does not have the gateway's label", nameOf(&others.Items[0])).
			Fix("keep nothing but the gateway in that namespace"))
	}
	return found
}

// judgeHostPods takes a node that the API server cannot call for one whose pods the cluster cannot reach either.
func judgeHostPods(c *config.Config) findings {
	switch {
	case !c.Kind.Capabilities.HostLocal:
		return nil
	case c.GatewayHostPods:
		return findings{checkPodAddress.OK("withheld, so Services reach this host's pods through the gateway")}
	case !c.GatewayKubeletAPI:
		return nil
	}
	return findings{checkPodAddress.Warn("this host's pods publish addresses that other nodes probably cannot reach, and Services send traffic there").
		Fix("set VKUBELET_GATEWAY_HOST_PODS=true, unless those addresses are routed, or a kube-proxy or routes on this site need them")}
}

// judgeLink compares a served Node with the gateway's view of it. It reports whether the API server's call is worth trying.
func (p gatewayProbe) judgeLink(e kubeletEndpoint, wantsPort bool) (callable bool, _ finding) {
	given := netip.AddrPortFrom(p.record.Address, uint16(p.welcome.KubeletPort)).String()
	switch {
	case e.Node.Annotations[gateway.KeyAnnotation] == "":
		return !wantsPort, checkLink.Fail("the running agent does not use the gateway").Fix("restart it with VKUBELET_GATEWAY=true")
	case !p.welcome.Linked:
		return !wantsPort, checkLink.Fail("the agent is running, but the gateway has no link from %s", e.Node.Name).Fix(readTheLog)
	case !wantsPort:
		return true, checkLink.OK("%s is linked, and keeps its direct path", e.Node.Name)
	case p.welcome.KubeletPort == 0:
		return false, checkLink.Fail("%s is linked, but has no port at the gateway", e.Node.Name).
			Fix("restart the agent if VKUBELET_GATEWAY_KUBELET_API has changed; else widen the gateway's VKUBELET_GATEWAY_KUBELET_PORTS")
	case e.hostPort() != given:
		return false, checkLink.Fail("%s advertises %s, and not the gateway's %s", e.Node.Name, e.hostPort(), given).Fix(readTheLog)
	}
	return true, checkLink.OK("%s is linked, and advertises the gateway's %s", e.Node.Name, given)
}

// judgeUnexpectedLink is for settings that leave the gateway off.
func judgeUnexpectedLink(node *v1.Node) findings {
	if node.Annotations[gateway.KeyAnnotation] == "" {
		return nil
	}
	return findings{checkLink.Warn("the running agent uses the gateway and these settings do not, so the gateway is not checked").
		Fix("run doctor with the agent's VKUBELET_GATEWAY=true, or restart the agent without it")}
}

// checkLink reports whether the API server's call is worth trying.
func (d *doctor) checkLink(cluster *apiServer, probe *gatewayProbe, e kubeletEndpoint) bool {
	c := d.config
	if probe == nil {
		d.skip("the gateway has to answer first", checkLink)
		return !c.GatewayKubeletAPI
	}
	callable, found := probe.judgeLink(e, c.GatewayKubeletAPI)
	d.report(found)
	if e.behindGateway() && c.Kind.Capabilities.HostLocal {
		d.run(checkNodeAddress, func(ctx context.Context) findings {
			return judgeAddOns(e.Node, cluster.boundPods(ctx, e.Node.Name, e.Namespace))
		})
	}
	return callable
}

// judgeAddOns looks for pods that may take the Node's first address for the host's.
func judgeAddOns(node *v1.Node, pods []v1.Pod) findings {
	var addOns []*v1.Pod
	for _, pod := range pods {
		owner := metav1.GetControllerOf(&pod)
		if pod.Spec.HostNetwork && (owner != nil && owner.Kind == "DaemonSet" || strings.HasPrefix(pod.Name, "kube-proxy")) {
			addOns = append(addOns, &pod)
		}
	}
	if addOns == nil {
		return nil
	}
	return findings{checkNodeAddress.Warn("the Node's first InternalIP is the gateway's, and kube-proxy or a network add-on among these pods may take it for the host's").
		list(addOns).
		Fix("give them status.hostIP (%s), as with kube-proxy's --bind-address; or set VKUBELET_GATEWAY_KUBELET_API=false if the API server reaches this host",
			strings.Join(kube.HostIPs(node), ", "))}
}

// gatewayObstacles are the signs that the API server does not reach the gateway's address.
func (c *apiServer) gatewayObstacles(ctx context.Context, e kubeletEndpoint) findings {
	managed := strings.Contains(c.version, "-eks-") || strings.Contains(c.version, "-gke.") || strings.HasSuffix(c.client.URL.Hostname(), ".azmk8s.io")
	if !managed {
		return nil
	}
	address := e.address(v1.NodeInternalIP)
	service, err := link.Settings{Namespace: e.GatewayNamespace}.Service(ctx, c.client)
	if err != nil || service == nil || !slices.Contains(service.Spec.ClusterIPs, address) {
		return nil
	}
	return findings{checkReach.Warn("the gateway's address %s is a ClusterIP, which a managed control plane may not reach", address).
		Fix("if the command below fails, put an internal load balancer before the ports of the gateway's Service, and give the gateway its IP as VKUBELET_GATEWAY_ADDRESS")}
}
