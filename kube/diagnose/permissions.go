package diagnose

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
)

// samplePods is enough to find one of each kind of thing that pods name.
const samplePods = 50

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

// rule is a right that the agent needs.
type rule struct {
	kube.Right
	// perPod is set where the Node authorizer grants only what a bound pod names.
	// It returns such a name, or none.
	perPod func(*v1.Pod) string
}

func (n Needs) rules() []rule {
	verbs := strings.Fields
	onLease := verbs("get") // to see whether another agent has the Node
	if n.Lease {
		onLease = verbs("create get update")
	}
	rules := []rule{
		{Right: kube.Right{Verbs: verbs("create get list watch patch"), Resource: "nodes", Name: n.NodeName}},
		{Right: kube.Right{Verbs: verbs("patch"), Resource: "nodes", Subresource: "status", Name: n.NodeName}},
		{Right: kube.Right{Verbs: onLease, Group: "coordination.k8s.io", Resource: "leases", Namespace: v1.NamespaceNodeLease, Name: n.NodeName}},
		{Right: kube.Right{Verbs: verbs("list watch"), Resource: "pods", Namespace: n.Namespace, Selector: onNode(n.NodeName)}},
		{Right: kube.Right{Verbs: verbs("delete"), Resource: "pods", Namespace: n.Namespace}},
		{Right: kube.Right{Verbs: verbs("patch"), Resource: "pods", Subresource: "status", Namespace: n.Namespace}},
		{Right: kube.Right{Verbs: verbs("list watch"), Resource: "services"}},
		{Right: kube.Right{Verbs: verbs("create patch"), Resource: "events", Namespace: n.Namespace}},
		{Right: kube.Right{Verbs: verbs("create"), Group: "authentication.k8s.io", Resource: "tokenreviews"}},
		{Right: kube.Right{Verbs: verbs("create"), Group: "authorization.k8s.io", Resource: "subjectaccessreviews"}},
		{Right: kube.Right{Verbs: verbs("get"), Resource: "pods", Namespace: n.Namespace}, perPod: func(pod *v1.Pod) string { return pod.Name }},
	}
	if n.Inputs {
		rules = append(rules, []rule{
			{Right: kube.Right{Verbs: verbs("create"), Resource: "serviceaccounts", Subresource: "token", Namespace: n.Namespace}, perPod: accountOf},
			{Right: kube.Right{Verbs: verbs("get list watch"), Resource: "configmaps", Namespace: n.Namespace}, perPod: configMapOf},
			{Right: kube.Right{Verbs: verbs("get list watch"), Resource: "secrets", Namespace: n.Namespace}, perPod: secretOf},
		}...)
	}
	if n.Claims {
		rules = append(rules, []rule{
			{Right: kube.Right{Verbs: verbs("get"), Resource: "persistentvolumeclaims", Namespace: n.Namespace}, perPod: claimOf},
			{Right: kube.Right{Verbs: verbs("get"), Resource: "persistentvolumes"}, perPod: func(*v1.Pod) string { return "" }},
		}...)
	}
	if n.Namespace != "" {
		// Before it removes a pod that it does not know, the agent looks in every namespace.
		rules = append(rules, rule{Right: kube.Right{Verbs: verbs("list"), Resource: "pods", Selector: onNode(n.NodeName)}})
	}
	if n.Election.Name != "" {
		rules = append(rules, rule{Right: kube.Right{Verbs: verbs("create get update"), Group: "coordination.k8s.io", Resource: "leases", Namespace: n.Election.Namespace, Name: n.Election.Name}})
	}
	if n.Certificates {
		rules = append(rules, rule{Right: kube.Right{Verbs: verbs("create get list watch"), Group: "certificates.k8s.io", Resource: "certificatesigningrequests"}})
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
			r.Namespace, r.Name = pods[i].Namespace, r.perPod(&pods[i])
			rules = append(rules, r)
		} else {
			unasked = append(unasked, r.Path())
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
	denied, err := c.client.Denied(ctx, r.Right)
	switch {
	case err != nil:
		return CheckPermission.Warn("cannot ask about %s: %v", r.Path(), err).
			Run("kubectl auth can-i --list, with the agent's kubeconfig")
	case len(denied.Verbs) > 0:
		return CheckPermission.Fail("may not %s", denied).Fix("%s", fix(denied.Verbs))
	}
	return CheckPermission.OK("%s", r.Right)
}

// grant returns the commands that give who the verbs.
func (r rule) grant(who Identity, verbs []string) string {
	role := "vkubelet-" + strings.Trim(r.Resource+"-"+r.Subresource, "-") + "-" + strings.Join(verbs, "-")
	kind, scope := "clusterrole", ""
	if r.Namespace != "" {
		kind, scope = "role", " -n "+r.Namespace
	}
	user := "'" + strings.ReplaceAll(cmp.Or(who.Username, "USER"), "'", `'\''`) + "'"
	return fmt.Sprintf("kubectl create %[1]s %[2]s%[3]s --verb=%[4]s --resource=%[5]s && kubectl create %[1]sbinding %[2]s%[3]s --%[1]s=%[2]s --user=%[6]s",
		kind, role, scope, strings.Join(verbs, ","), r.Path(), user)
}
