package diagnose

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
)

const (
	// samplePods is enough to find one of each kind of thing that pods name.
	samplePods = 50
)

// Needs are the settings that decide what the agent asks of the API server.
type Needs struct {
	// NodeName is empty for an agent with several Nodes, which needs rights to all.
	NodeName string
	// Namespace is the only one served, if set.
	Namespace string
	Lease     bool
	// Inputs says that pods take ConfigMaps, Secrets and tokens, and Claims that they may have volume claims.
	Inputs, Claims bool
	// Certificates says that the agent gets or renews a certificate through CSRs.
	Certificates bool
	// Election is the Lease that standbys contend for, if they do.
	Election types.NamespacedName
}

// rule is a set of verbs on one resource, asked for as the agent would.
type rule struct {
	verbs                        []string
	group, resource, subresource string
	namespace, name, selector    string
	// perPod is set where the Node authorizer grants only what a bound pod names.
	// It returns such a name, or none.
	perPod func(*v1.Pod) string
}

func csrRule() rule {
	return rule{verbs: []string{"create", "get", "list", "watch"}, group: "certificates.k8s.io", resource: "certificatesigningrequests"}
}

func (n Needs) rules() []rule {
	verbs := strings.Fields
	rules := []rule{
		{verbs: verbs("create get list watch patch"), resource: "nodes", name: n.NodeName},
		{verbs: verbs("patch"), resource: "nodes", subresource: "status", name: n.NodeName},
		{verbs: verbs("get"), group: "coordination.k8s.io", resource: "leases", namespace: v1.NamespaceNodeLease, name: n.NodeName},
		{verbs: verbs("list watch"), resource: "pods", namespace: n.Namespace, selector: onNode(n.NodeName)},
		{verbs: verbs("delete"), resource: "pods", namespace: n.Namespace},
		{verbs: verbs("patch"), resource: "pods", subresource: "status", namespace: n.Namespace},
		{verbs: verbs("list watch"), resource: "services"},
		{verbs: verbs("create patch"), resource: "events", namespace: n.Namespace},
		{verbs: verbs("create"), group: "authentication.k8s.io", resource: "tokenreviews"},
		{verbs: verbs("create"), group: "authorization.k8s.io", resource: "subjectaccessreviews"},
		{verbs: verbs("get"), resource: "pods", namespace: n.Namespace, perPod: func(pod *v1.Pod) string { return pod.Name }},
	}
	if n.Inputs {
		rules = append(rules, []rule{
			{verbs: verbs("create"), resource: "serviceaccounts", subresource: "token", namespace: n.Namespace, perPod: accountOf},
			{verbs: verbs("get list watch"), resource: "configmaps", namespace: n.Namespace, perPod: configMapOf},
			{verbs: verbs("get list watch"), resource: "secrets", namespace: n.Namespace, perPod: secretOf},
		}...)
	}
	if n.Claims {
		rules = append(rules, []rule{
			{verbs: verbs("get"), resource: "persistentvolumeclaims", namespace: n.Namespace, perPod: claimOf},
			{verbs: verbs("get"), resource: "persistentvolumes", perPod: func(*v1.Pod) string { return "" }},
		}...)
	}
	if n.Lease {
		rules[2].verbs = verbs("create get update")
	}
	if n.Namespace != "" {
		// Before it removes a pod that it does not know, the agent looks in every namespace.
		rules = append(rules, rule{verbs: verbs("list"), resource: "pods", selector: onNode(n.NodeName)})
	}
	if n.Election.Name != "" {
		rules = append(rules, rule{verbs: verbs("create get update"), group: "coordination.k8s.io", resource: "leases", namespace: n.Election.Namespace, name: n.Election.Name})
	}
	if n.Certificates {
		rules = append(rules, csrRule())
	}
	return rules
}

func onNode(name string) string {
	if name == "" {
		return ""
	}
	return fields.OneTermEqualSelector("spec.nodeName", name).String()
}

// boundPods returns some of the node's pods, or none if they cannot be listed.
func (c *Cluster) boundPods(ctx context.Context, nodeName, namespace string) []v1.Pod {
	list, err := c.client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{FieldSelector: onNode(nodeName), Limit: samplePods})
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(list.Items, func(pod v1.Pod) bool { return pod.DeletionTimestamp != nil })
}

// Permissions asks about each thing that the agent does.
func (c *Cluster) Permissions(ctx context.Context, who Identity, needs Needs) []Finding {
	pods := c.boundPods(ctx, needs.NodeName, needs.Namespace)
	var rules []rule
	var unasked []string
	for _, r := range needs.rules() {
		if r.perPod == nil || !who.isNode() {
			rules = append(rules, r)
		} else if i := slices.IndexFunc(pods, func(pod v1.Pod) bool { return r.perPod(&pod) != "" }); i >= 0 {
			r.namespace, r.name = pods[i].Namespace, r.perPod(&pods[i])
			rules = append(rules, r)
		} else {
			unasked = append(unasked, r.path())
		}
	}

	found := make([]Finding, len(rules))
	var asking sync.WaitGroup
	for i, r := range rules {
		asking.Go(func() {
			found[i] = c.review(ctx, r, func(denied []string) string {
				if who.isNode() && needs.NodeName == "" {
					return "a node's own credentials serve one Node: give the agent another identity"
				} else if who.isNode() {
					return "start the API server with --authorization-mode=Node,RBAC"
				}
				return r.grant(who, denied)
			})
		})
	}
	asking.Wait()
	if needs.Election.Name != "" && who.isNode() {
		found = append(found, CheckPermission.Fail("a node's own credentials cannot hold the Lease %s", needs.Election).
			Fix("give the agents another identity, such as the service account of deploy/kubernetes/agent.yaml"))
	}
	if len(unasked) > 0 {
		found = append(found, CheckPermission.Skip("a node gets these only for a bound pod's own, and none was found to ask about: %s", strings.Join(unasked, ", ")))
	}
	return found
}

func (c *Cluster) review(ctx context.Context, r rule, fix func(denied []string) string) Finding {
	var denied []string
	for _, verb := range r.verbs {
		allowed, err := c.may(ctx, verb, r)
		if err != nil {
			return CheckPermission.Warn("cannot ask about %s: %v", r.path(), err).
				Run("kubectl auth can-i --list, with the agent's kubeconfig")
		}
		if !allowed {
			denied = append(denied, verb)
		}
	}
	if len(denied) > 0 {
		return CheckPermission.Fail("may not %s", r.describe(denied)).Fix("%s", fix(denied))
	}
	return CheckPermission.OK("%s", r.describe(r.verbs))
}

func (c *Cluster) may(ctx context.Context, verb string, r rule) (bool, error) {
	attributes := &authorizationv1.ResourceAttributes{
		Verb: verb, Group: r.group, Resource: r.resource, Subresource: r.subresource, Namespace: r.namespace, Name: r.name,
	}
	if verb == "create" && r.subresource == "" {
		attributes.Name = "" // such a request has no name in its path
	}
	if r.selector != "" {
		attributes.FieldSelector = &authorizationv1.FieldSelectorAttributes{RawSelector: r.selector}
	}
	review, err := c.client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx,
		&authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: attributes}},
		metav1.CreateOptions{})
	return err == nil && review.Status.Allowed, err
}

// path is the resource as `kubectl create clusterrole` takes it.
func (r rule) path() string {
	path := r.resource
	if r.group != "" {
		path += "." + r.group
	}
	if r.subresource != "" {
		path += "/" + r.subresource
	}
	return path
}

func (r rule) describe(verbs []string) string {
	text := strings.Join(verbs, ", ") + " " + r.path()
	if which := cmp.Or(r.name, r.selector); which != "" {
		text += " (" + which + ")"
	}
	if r.namespace != "" {
		text += " in " + r.namespace
	}
	return text
}

// grant returns the commands that give who the verbs.
func (r rule) grant(who Identity, verbs []string) string {
	role := "vkubelet-" + strings.Trim(r.resource+"-"+r.subresource, "-") + "-" + strings.Join(verbs, "-")
	kind, scope := "clusterrole", ""
	if r.namespace != "" {
		kind, scope = "role", " -n "+r.namespace
	}
	user := "'" + strings.ReplaceAll(cmp.Or(who.Username, "USER"), "'", `'\''`) + "'"
	return fmt.Sprintf("kubectl create %[1]s %[2]s%[3]s --verb=%[4]s --resource=%[5]s && kubectl create %[1]sbinding %[2]s%[3]s --%[1]s=%[2]s --user=%[6]s",
		kind, role, scope, strings.Join(verbs, ","), r.path(), user)
}
