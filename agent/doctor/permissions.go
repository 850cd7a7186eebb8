package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube"
)

// samplePods is enough to find one of each kind of thing that pods name.
const samplePods = 50

// rule is a right that the agent needs.
type rule struct {
	kube.Right
	// perPod is set where the Node authorizer grants only what a bound pod names.
	// It returns such a name, or none.
	perPod func(*v1.Pod) string
	// onlyFor names the feature, if the agent does without the right until that is used.
	onlyFor string
}

// ownNode is the only Node that the agent needs rights to. It is empty if the agent serves several.
func ownNode(c *config.Config) string {
	if c.NodeCount > 1 {
		return ""
	}
	return c.NodeName
}

// neededRights lists what an agent with these settings asks of the API server.
func neededRights(c *config.Config) []rule {
	nodeName := ownNode(c)
	verbs := strings.Fields
	onLease := verbs("get") // to see whether another agent has the Node
	if c.NodeLease {
		onLease = verbs("create get update")
	}
	rules := []rule{
		{Right: kube.Right{Verbs: verbs("create get list watch patch"), Resource: "nodes", Name: nodeName}},
		{Right: kube.Right{Verbs: verbs("patch"), Resource: "nodes", Subresource: "status", Name: nodeName}},
		{Right: kube.Right{Verbs: onLease, Group: "coordination.k8s.io", Resource: "leases", Namespace: v1.NamespaceNodeLease, Name: nodeName}},
		{Right: kube.Right{Verbs: verbs("list watch"), Resource: "pods", Namespace: c.Namespace, Selector: onNode(nodeName)}},
		{Right: kube.Right{Verbs: verbs("delete"), Resource: "pods", Namespace: c.Namespace}},
		{Right: kube.Right{Verbs: verbs("patch"), Resource: "pods", Subresource: "status", Namespace: c.Namespace}},
		{Right: kube.Right{Verbs: verbs("list watch"), Resource: "services"}},
		{Right: kube.Right{Verbs: verbs("create patch"), Resource: "events", Namespace: c.Namespace}},
		{Right: kube.Right{Verbs: verbs("create"), Group: "authentication.k8s.io", Resource: "tokenreviews"}},
		{Right: kube.Right{Verbs: verbs("create"), Group: "authorization.k8s.io", Resource: "subjectaccessreviews"}},
		{Right: kube.Right{Verbs: verbs("get"), Resource: "pods", Namespace: c.Namespace}, perPod: func(pod *v1.Pod) string { return pod.Name }},
	}
	if !c.Kind.Capabilities.Simulated {
		rules = append(rules, []rule{
			{Right: kube.Right{Verbs: verbs("create"), Resource: "serviceaccounts", Subresource: "token", Namespace: c.Namespace}, perPod: accountOf},
			{Right: kube.Right{Verbs: verbs("get list watch"), Resource: "configmaps", Namespace: c.Namespace}, perPod: configMapOf},
			{Right: kube.Right{Verbs: verbs("get list watch"), Resource: "secrets", Namespace: c.Namespace}, perPod: secretOf},
		}...)
	}
	if c.Kind.Capabilities.VolumeClaims {
		const csi = "CSI volumes"
		rules = append(rules, []rule{
			{Right: kube.Right{Verbs: verbs("get"), Resource: "persistentvolumeclaims", Namespace: c.Namespace}, perPod: claimOf},
			{Right: kube.Right{Verbs: verbs("get"), Resource: "persistentvolumes"}, perPod: unnamed},
			{Right: kube.Right{Verbs: verbs("list watch"), Group: storagev1.GroupName, Resource: "csidrivers"}, onlyFor: csi},
			{Right: kube.Right{Verbs: verbs("create get update delete"), Group: storagev1.GroupName, Resource: "csinodes", Name: nodeName}, onlyFor: csi},
			{Right: kube.Right{Verbs: verbs("get"), Group: storagev1.GroupName, Resource: "volumeattachments"}, onlyFor: csi, perPod: unnamed},
			{Right: kube.Right{Verbs: verbs("patch"), Resource: "persistentvolumeclaims", Subresource: "status", Namespace: c.Namespace}, onlyFor: "expanded volumes", perPod: claimOf},
		}...)
	}
	if c.Kind.Capabilities.RuntimeClasses {
		rules = append(rules, rule{Right: kube.Right{Verbs: verbs("get"), Group: "node.k8s.io", Resource: "runtimeclasses"}, onlyFor: "pods with a runtimeClassName"})
	}
	if c.Namespace != "" {
		// Before it removes a pod that it does not know, the agent looks in every namespace.
		rules = append(rules, rule{Right: kube.Right{Verbs: verbs("list"), Resource: "pods", Selector: onNode(nodeName)}})
	}
	if c.LeaderElect {
		rules = append(rules, rule{Right: kube.Right{Verbs: verbs("create get update"), Group: "coordination.k8s.io", Resource: "leases", Namespace: c.LeaderNamespace, Name: c.LeaderLease()}})
	}
	if c.Joining != nil || c.ServingCertCSR {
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
func (c *apiServer) boundPods(ctx context.Context, nodeName, namespace string) []v1.Pod {
	list, err := c.client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{FieldSelector: onNode(nodeName), Limit: samplePods})
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(list.Items, func(pod v1.Pod) bool { return pod.DeletionTimestamp != nil })
}

// judgePermissions asks about each thing that the agent does.
func (c *apiServer) judgePermissions(ctx context.Context, who identity, settings *config.Config) findings {
	pods := c.boundPods(ctx, ownNode(settings), settings.Namespace)
	var rules []rule
	var unasked []string
	for _, r := range neededRights(settings) {
		if r.perPod == nil || !who.isNode() {
			rules = append(rules, r)
		} else if i := slices.IndexFunc(pods, func(pod v1.Pod) bool { return r.perPod(&pod) != "" }); i >= 0 {
			r.Namespace, r.Name = pods[i].Namespace, r.perPod(&pods[i])
			rules = append(rules, r)
		} else {
			unasked = append(unasked, r.Path())
		}
	}

	found := make(findings, len(rules))
	var asking sync.WaitGroup
	for i, r := range rules {
		asking.Go(func() {
			found[i] = c.review(ctx, r, func(denied []string) string {
				if who.isNode() && ownNode(settings) == "" {
					return "a node's own credentials serve one Node: give the agent another identity"
				} else if who.isNode() {
					return "start the API server with --authorization-mode=Node,RBAC"
				}
				return r.grant(who, denied)
			})
		})
	}
	asking.Wait()
	if settings.LeaderElect && who.isNode() {
		found = append(found, checkPermission.Fail("a node's own credentials cannot hold the Lease %s/%s", settings.LeaderNamespace, settings.LeaderLease()).
			Fix("give the agents another identity, such as the service account of deploy/kubernetes/agent.yaml"))
	}
	if len(unasked) > 0 {
		found = append(found, checkPermission.Skip("a node gets these only for a bound pod's own, and none was found to ask about: %s", strings.Join(unasked, ", ")))
	}
	return found
}

func (c *apiServer) review(ctx context.Context, r rule, fix func(denied []string) string) finding {
	denied, err := c.client.Denied(ctx, r.Right)
	switch {
	case err != nil:
		return checkPermission.Warn("cannot ask about %s: %v", r.Path(), err).
			Run("kubectl auth can-i --list, with the agent's kubeconfig")
	case len(denied.Verbs) > 0 && r.onlyFor != "":
		return checkPermission.Warn("may not %s, which %s need", denied, r.onlyFor).Fix("%s", fix(denied.Verbs))
	case len(denied.Verbs) > 0:
		return checkPermission.Fail("may not %s", denied).Fix("%s", fix(denied.Verbs))
	}
	return checkPermission.OK("%s", r.Right)
}

// grant returns the commands that give who the verbs.
func (r rule) grant(who identity, verbs []string) string {
	role := "vkubelet-" + strings.Trim(r.Resource+"-"+r.Subresource, "-") + "-" + strings.Join(verbs, "-")
	kind, scope := "clusterrole", ""
	if r.Namespace != "" {
		kind, scope = "role", " -n "+r.Namespace
	}
	user := "'" + strings.ReplaceAll(cmp.Or(who.Username, "USER"), "'", `'\''`) + "'"
	return fmt.Sprintf("kubectl create %[1]s %[2]s%[3]s --verb=%[4]s --resource=%[5]s && kubectl create %[1]sbinding %[2]s%[3]s --%[1]s=%[2]s --user=%[6]s",
		kind, role, scope, strings.Join(verbs, ","), r.Path(), user)
}

// Each function below returns one object of a kind that the pod names, or none.

// unnamed is for the objects that a pod names only through others.
func unnamed(*v1.Pod) string { return "" }

func accountOf(pod *v1.Pod) string { return pod.Spec.ServiceAccountName }

func configMapOf(pod *v1.Pod) string {
	for _, volume := range pod.Spec.Volumes {
		if volume.ConfigMap != nil {
			return volume.ConfigMap.Name
		}
		if volume.Projected == nil {
			continue
		}
		for _, source := range volume.Projected.Sources {
			if source.ConfigMap != nil {
				return source.ConfigMap.Name
			}
		}
	}
	return ""
}

func secretOf(pod *v1.Pod) string {
	for _, volume := range pod.Spec.Volumes {
		if volume.Secret != nil {
			return volume.Secret.SecretName
		}
	}
	if secrets := pod.Spec.ImagePullSecrets; len(secrets) > 0 {
		return secrets[0].Name
	}
	return ""
}

func claimOf(pod *v1.Pod) string {
	for _, volume := range pod.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil {
			return volume.PersistentVolumeClaim.ClaimName
		}
	}
	return ""
}
