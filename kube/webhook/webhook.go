// Package webhook keeps the ValidatingWebhookConfiguration by which the API server
// calls an agent.
package webhook

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	typedv1 "k8s.io/client-go/kubernetes/typed/admissionregistration/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/flowcontrol"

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

const (
	firstRetry, lastRetry = 100 * time.Millisecond, 15 * time.Second
	// The rate of writes is bounded, in case something keeps undoing them.
	writeBurst, writesPerSecond = 10, 0.2
	// unregisterTimeout fits into the time that a stopping agent gives its parts.
	unregisterTimeout = time.Second
)

type configuration = registrationv1.ValidatingWebhookConfiguration

// Registration points the API server at one run of an agent.
type Registration struct {
	Scope
	Client  *kube.Client
	Address netip.AddrPort
	// CABundle is unique to this run, so it distinguishes this configuration from a successor's.
	CABundle []byte
	// Owner returns the Node with which the configuration is garbage collected.
	Owner func() *v1.Node
	Log   *slog.Logger
}

func (r *Registration) configurations() typedv1.ValidatingWebhookConfigurationInterface {
	return r.Client.Heartbeat.AdmissionregistrationV1().ValidatingWebhookConfigurations()
}

// Run reconciles the configuration until ctx ends. It then deletes it, since the
// next run may have the gate off, and so no permission to delete it.
func (r *Registration) Run(ctx context.Context) error {
	changed := kube.NewSignal()
	if err := r.watch(ctx, changed.Notify); err != nil {
		return err
	}
	defer r.unregister(ctx)

	writes := flowcontrol.NewTokenBucketRateLimiter(writesPerSecond, writeBurst)
	backoff, reported := kube.Backoff(firstRetry, lastRetry), false
	for {
		var retry <-chan time.Time
		switch err := r.reconcile(ctx, writes); {
		case ctx.Err() != nil:
			return nil
		case err == nil:
			backoff, reported = kube.Backoff(firstRetry, lastRetry), false
		default:
			if !reported && !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) {
				r.Log.Warn("cannot keep the admission webhook registered; trying again", "name", r.Name(), "error", err)
				reported = true
			}
			retry = time.After(backoff.Step())
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		case <-retry:
		}
	}
}

// watch calls notify at each change. It does so at each failure too, so that reconcile reports the cause.
func (r *Registration) watch(ctx context.Context, notify func()) error {
	source := cache.NewListWatchFromClient(r.Client.AdmissionregistrationV1().RESTClient(), resource, metav1.NamespaceAll,
		fields.OneTermEqualSelector(metav1.ObjectNameField, r.Name()))
	whole := func(c *configuration) *configuration { return c }
	informer := kube.NewInformer(source, &configuration{}, whole, func(_, _ *configuration) { notify() })
	if err := informer.SetWatchErrorHandler(func(*cache.Reflector, error) { notify() }); err != nil {
		return err
	}
	go informer.RunWithContext(ctx)
	go func() { // the informer reports no deletion that came before its first list
		if cache.WaitFor(ctx, "", informer.HasSyncedChecker()) {
			notify()
		}
	}()
	return nil
}

func (r *Registration) reconcile(ctx context.Context, writes flowcontrol.RateLimiter) error {
	stored, err := r.configurations().Get(ctx, r.Name(), metav1.GetOptions{})
	missing := apierrors.IsNotFound(err)
	if missing {
		stored = &configuration{ObjectMeta: metav1.ObjectMeta{Name: r.Name()}}
	} else if err != nil {
		return err
	}
	owner := r.Owner()
	if owner.UID == "" {
		return errors.New("its owner, the Node, is not registered")
	}
	wanted := stored.DeepCopy()
	wanted.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: owner.Name, UID: owner.UID}}
	wanted.Webhooks = r.Webhooks(r.Address, r.CABundle)
	if equality.Semantic.DeepEqual(stored, wanted) {
		return nil
	}

	if err := writes.Wait(ctx); err != nil {
		return err
	}
	if missing {
		_, err = r.configurations().Create(ctx, wanted, metav1.CreateOptions{})
	} else {
		_, err = r.configurations().Update(ctx, wanted, metav1.UpdateOptions{})
	}
	if err == nil {
		r.Log.Info("registered the admission webhook", "name", r.Name(), "url", URL(r.Address))
	}
	return err
}

func (r *Registration) unregister(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), unregisterTimeout)
	defer cancel()
	stored, err := r.configurations().Get(ctx, r.Name(), metav1.GetOptions{})
	if err == nil && len(stored.Webhooks) > 0 && bytes.Equal(stored.Webhooks[0].ClientConfig.CABundle, r.CABundle) {
		unchanged := &metav1.Preconditions{UID: &stored.UID, ResourceVersion: &stored.ResourceVersion}
		err = r.configurations().Delete(ctx, r.Name(), metav1.DeleteOptions{Preconditions: unchanged})
	}
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
		r.Log.Warn("the admission webhook may stay registered, which blocks nothing", "name", r.Name(), "error", err)
	}
}
