// Package webhook keeps the ValidatingWebhookConfiguration by which the API server
// calls an agent.
package webhook

import (
	"net/netip"
	"strings"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
)

const (
	// ProbeAnnotation on a dry run has the webhook deny it with ProbeAnswer.
	ProbeAnnotation = "virtual-kubelet.io/admission-probe"
	// ProbeAnswer tells doctor that its probe reached the webhook.
	ProbeAnswer = "the probe has arrived"

	resource = "validatingwebhookconfigurations"
	// timeoutSeconds is how long a silent agent delays an object that is pinned to it.
	timeoutSeconds = 2
)

// The conditions keep the API server from waiting on this agent for objects that it
// would pass anyway. One that fails to evaluate skips the webhook.
const (
	// pinnedCondition is also in deploy/kubernetes/admission.yaml, whose policy allows no other. A release
	// that changes it must allow the old one too, since a cluster's agents are upgraded one by one.
	pinnedCondition = `[request.resource.resource == "pods" ? object.spec :
object.spec.?jobTemplate.orValue(object).spec.template.spec].exists(pod,
has(pod.nodeName) ? pod.nodeName.matches("NODES") :
pod.?nodeSelector[?"kubernetes.io/hostname"].hasValue() ? pod.nodeSelector["kubernetes.io/hostname"].matches("NODES") :
pod.?nodeSelector[?"virtual-kubelet.io/provider"].hasValue() ? pod.nodeSelector["virtual-kubelet.io/provider"] == "PROVIDER" :
pod.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([{}]).all(term,
term.?matchFields.orValue([]).exists(r, r.operator == "In" && r.values.all(v, v.matches("NODES"))) ||
term.?matchExpressions.orValue([]).exists(r, r.operator == "In" && r.values.all(v,
r.key == "kubernetes.io/hostname" && v.matches("NODES") || r.key == "virtual-kubelet.io/provider" && v == "PROVIDER"))))`

	intentCondition = `request.resource.resource == "pods" && request.operation == "UPDATE" ||
"` + ProbeAnnotation + `" in object.metadata.?annotations.orValue({}) ||
!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false)) &&
(request.operation == "CREATE" || object.spec.?template != oldObject.spec.?template ||
object.spec.?jobTemplate != oldObject.spec.?jobTemplate)`
)

// Scope says which objects an agent wants to see.
type Scope struct {
	NodeName string
	// Numbered is set if the agent's Nodes are NodeName-0, NodeName-1 and so on.
	Numbered bool
	Provider string
	// Namespace is empty for all.
	Namespace string
}

// Name is that of the agent's configuration. Two agents may have one NodeName, but never one Node.
func (s Scope) Name() string { return "vkubelet-" + s.FirstNode() }

// FirstNode is the name of the Node that owns the configuration.
func (s Scope) FirstNode() string {
	if s.Numbered {
		return s.NodeName + "-0"
	}
	return s.NodeName
}

// Rights are those that a Registration uses.
func (s Scope) Rights() []kube.Right {
	return []kube.Right{{
		Verbs: []string{"get", "list", "watch", "create", "update", "delete"},
		Group: registrationv1.GroupName, Resource: resource, Name: s.Name(),
	}}
}

func (s Scope) pinned() string {
	nodes := strings.ReplaceAll(s.NodeName, ".", "[.]")
	if s.Numbered {
		nodes += "-[0-9]+"
	}
	return strings.NewReplacer("NODES", "^"+nodes+"$", "PROVIDER", s.Provider).Replace(pinnedCondition)
}

// URL is where the webhook at this address takes reviews.
func URL(address netip.AddrPort) string { return "https://" + address.String() + "/reviews" }

// Webhooks has every default filled in, so that it equals what the API server stores.
func (s Scope) Webhooks(address netip.AddrPort, caBundle []byte) []registrationv1.ValidatingWebhook {
	const create, update = registrationv1.Create, registrationv1.Update
	rule := func(group string, resources []string, operations ...registrationv1.OperationType) registrationv1.RuleWithOperations {
		return registrationv1.RuleWithOperations{Operations: operations, Rule: registrationv1.Rule{
			APIGroups: []string{group}, APIVersions: []string{"v1"}, Resources: resources, Scope: new(registrationv1.NamespacedScope),
		}}
	}
	var namespaces metav1.LabelSelector
	if s.Namespace != "" {
		namespaces.MatchLabels = map[string]string{v1.LabelMetadataName: s.Namespace}
	}
	return []registrationv1.ValidatingWebhook{{
		Name:         "admission.virtual-kubelet.io",
		ClientConfig: registrationv1.WebhookClientConfig{URL: new(URL(address)), CABundle: caBundle},
		Rules: []registrationv1.RuleWithOperations{
			rule("", []string{"pods"}, create),
			rule("", []string{"pods/ephemeralcontainers"}, update),
			rule("", []string{"replicationcontrollers"}, create, update),
			rule("apps", []string{"daemonsets", "deployments", "replicasets", "statefulsets"}, create, update),
			rule("batch", []string{"cronjobs", "jobs"}, create, update),
		},
		MatchConditions:         []registrationv1.MatchCondition{{Name: "pinned", Expression: s.pinned()}, {Name: "intended", Expression: intentCondition}},
		NamespaceSelector:       &namespaces,
		ObjectSelector:          &metav1.LabelSelector{},
		MatchPolicy:             new(registrationv1.Equivalent),
		FailurePolicy:           new(registrationv1.Ignore),
		SideEffects:             new(registrationv1.SideEffectClassNone),
		TimeoutSeconds:          new(int32(timeoutSeconds)),
		AdmissionReviewVersions: []string{"v1"},
	}}
}
