package doctor

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/gates"
	"github.com/vkubelet/vkubelet/kube/balancer"
	"github.com/vkubelet/vkubelet/kube/webhook"
	"github.com/vkubelet/vkubelet/provider"
)

func (d *doctor) checkGates(cluster *apiServer) {
	if d.skipIfWrong([]string{config.GatesVariable}, "feature gates") {
		return
	}
	for _, gate := range gates.Enabled(d.config) {
		check := checkName(gate.Name + " gate")
		d.run(check, func(ctx context.Context) findings {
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

const checkWebhook checkName = "admission webhook"

const fixWebhook = "see why in the agent's log, and apply this release's deploy/kubernetes/admission.yaml"

func (d *doctor) checkAdmission(ctx context.Context, cluster *apiServer) findings {
	const port checkName = "admission port"
	if d.config.Loader.Failed(config.AdmissionPortVariable) {
		return findings{port.Skip("%s has to be put right first", config.AdmissionPortVariable)}
	}
	found := findings{d.judgePort(ctx, port, d.config.ListenOn(d.config.AdmissionPort), config.AdmissionPortVariable, "VKUBELET_LISTEN_ADDRESS")}
	return append(found, cluster.judgeWebhook(ctx, gates.WebhookScope(d.config), d.agentRuns())...)
}

// judgeWebhook looks at the configuration, and at whether the API server reaches the
// webhook, which failurePolicy Ignore hides. It stores nothing.
func (c *apiServer) judgeWebhook(ctx context.Context, s webhook.Scope, agentRuns bool) findings {
	unread := func(err error) findings { return findings{checkWebhook.Skip("%v", err)} }
	stored, err := c.client.AdmissionregistrationV1().ValidatingWebhookConfigurations().Get(ctx, s.Name(), metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err) && agentRuns:
		return findings{checkWebhook.Fail("%s is not registered", s.Name()).Fix("restart the agent if the gate is new; else " + fixWebhook)}
	case apierrors.IsNotFound(err):
		return findings{checkWebhook.Skip("%s is registered only while the agent runs", s.Name())}
	case err != nil:
		return unread(err)
	case !agentRuns:
		return findings{checkWebhook.Skip("%s is registered, but this agent is not running", s.Name())}
	}
	node, err := c.client.CoreV1().Nodes().Get(ctx, s.FirstNode(), metav1.GetOptions{})
	if err != nil {
		return unread(err)
	}

	// The address and the certificate are the leader's, who may be another agent.
	var address netip.AddrPort
	var caBundle []byte
	if hooks := stored.Webhooks; len(hooks) > 0 && hooks[0].ClientConfig.URL != nil {
		address = addressOn(node, *hooks[0].ClientConfig.URL)
		caBundle = hooks[0].ClientConfig.CABundle
	}
	if !address.IsValid() || !equality.Semantic.DeepEqual(stored.Webhooks, s.Webhooks(address, caBundle)) {
		return findings{checkWebhook.Fail("%s is not as these settings would have it", s.Name()).Fix("restart the agent if they are new; else " + fixWebhook)}
	}
	return findings{checkWebhook.OK("%s points at %s", s.Name(), address), c.callWebhook(ctx, s.Namespace, node, address, caBundle)}
}

// addressOn returns the URL's address only if it is the Node's.
func addressOn(node *v1.Node, rawURL string) (address netip.AddrPort) {
	if parsed, err := url.Parse(rawURL); err == nil &&
		slices.Contains(node.Status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: parsed.Hostname()}) {
		address, _ = netip.ParseAddrPort(parsed.Host)
	}
	return address
}

func (c *apiServer) callWebhook(ctx context.Context, namespace string, node *v1.Node, address netip.AddrPort, caBundle []byte) finding {
	const open = "let the API server connect to %s, or change VKUBELET_NODE_IP or VKUBELET_ADMISSION_PORT"
	dryRun := metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	_, refusal := c.client.CoreV1().Pods(cmp.Or(namespace, metav1.NamespaceDefault)).Create(ctx, probePod(node), dryRun)
	switch {
	case refusal == nil:
		return checkWebhook.Fail("the API server gets no answer from it, so nothing is refused early").Fix(open, address)
	case strings.Contains(refusal.Error(), webhook.ProbeAnswer):
		return checkWebhook.OK("the API server reaches it")
	}
	switch count, err := countReviews(ctx, address, caBundle); {
	case err != nil:
		return checkWebhook.Warn("it does not answer this host: %v", err).Fix(open, address)
	case count == 0:
		return checkWebhook.Warn("it has never been called, and no dry run can be made to try it: %v", refusal).
			Run("kubectl apply --dry-run=server, of a pod pinned to this node, and then " + programName + " doctor again")
	default:
		return checkWebhook.OK("it has been called; reviews since the agent started: %d", count)
	}
}

// probePod is a mirror pod, the one kind that a node may create, and passes every Pod Security level.
func probePod(node *v1.Node) *v1.Pod {
	owners := []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID, Controller: new(true)}}
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			GenerateName: "vkubelet-doctor-", OwnerReferences: owners,
			Annotations: map[string]string{v1.MirrorPodAnnotationKey: "probe", webhook.ProbeAnnotation: "true"},
		},
		Spec: v1.PodSpec{NodeName: node.Name, Containers: []v1.Container{{
			Name: "probe", Image: "none",
			SecurityContext: &v1.SecurityContext{
				RunAsNonRoot: new(true), AllowPrivilegeEscalation: new(false),
				Capabilities:   &v1.Capabilities{Drop: []v1.Capability{"ALL"}},
				SeccompProfile: &v1.SeccompProfile{Type: v1.SeccompProfileTypeRuntimeDefault},
			},
		}}},
	}
}

// countReviews asks the webhook how many reviews it has answered.
func countReviews(ctx context.Context, address netip.AddrPort, caBundle []byte) (count uint64, err error) {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(caBundle)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, webhook.URL(address), nil)
	if err != nil {
		return 0, err
	}
	transport := http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	_, err = fmt.Fscan(response.Body, &count)
	return count, err
}
