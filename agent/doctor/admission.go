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
	"github.com/vkubelet/vkubelet/kube/webhook"
)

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
			Run("kubectl apply --dry-run=server, of a pod pinned to this node, and then vkubelet doctor again")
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
