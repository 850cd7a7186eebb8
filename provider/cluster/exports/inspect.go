package exports

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const checkName = "relay"

// Rights returns what the relay and the mirrors need in the remote cluster.
func Rights() remoteapi.Rights {
	return remoteapi.Rights{
		Namespaced: []rbacv1.PolicyRule{
			remoteapi.Rule("", "services", "list watch create update delete"),
			remoteapi.Rule("apps", "deployments", "get list watch create update delete"),
		},
		Role:   "vkubelet-remote-gateway-namespace",
		Remedy: "apply deploy/kubernetes/remote-gateway.yaml to the remote cluster",
	}
}

// Inspect says how the node's relay stands. It does not link to it, which would cut off a running agent.
// The home cluster's identity may be unknown, so there is a finding for each cluster with a node of this name.
func Inspect(ctx context.Context, client *remoteapi.Client, node, image string) (findings []provider.Finding) {
	ofNode := labels.Set{remoteapi.NodeKey: remoteapi.Owner{Node: node}.Labels()[remoteapi.NodeKey]}
	namespaces, err := client.Core.Namespaces().List(ctx, metav1.ListOptions{LabelSelector: ofNode.String()})
	if err != nil {
		return []provider.Finding{unreadable(err)}
	}
	for _, namespace := range namespaces.Items {
		if namespace.Annotations[remoteapi.NamespaceKey] == relayHome {
			findings = append(findings, inspectRelay(ctx, client, namespace.Name))
		}
	}
	if len(findings) == 0 {
		return []provider.Finding{{Check: checkName, Detail: "there is none yet: the agent will start one from " + image}}
	}
	return findings
}

func inspectRelay(ctx context.Context, client *remoteapi.Client, namespace string) provider.Finding {
	list, err := client.Core.Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: relayLabels().String()})
	if err != nil {
		return unreadable(err)
	}
	var pods []*v1.Pod
	for i := range list.Items {
		pods = append(pods, &list.Items[i])
	}
	// The agent may have yet to bind its role here, and the pods tell most.
	deployment, err := client.Apps.Deployments(namespace).Get(ctx, relayName, metav1.GetOptions{})
	if err != nil && len(pods) == 0 {
		return provider.Finding{Check: checkName, Warning: true, Detail: fmt.Sprintf("there is none in %s: %v", namespace, err),
			Fix: "start the agent, which makes it; if it runs, its log says what is in the way"}
	}
	fix := provider.Fix(fmt.Sprintf("in the remote cluster, see kubectl -n %s describe deployment,pods", namespace))
	if why := whyNotServing(deployment, pods); why != "" {
		return provider.Finding{Check: checkName, Warning: true, Detail: "it does not serve, so new pods wait: " + why, Fix: fix}
	}
	if why := obstacle(deployment, pods); why != "" {
		return provider.Finding{Check: checkName, Warning: true, Detail: "one of its pods serves, and another cannot start: " + why, Fix: fix}
	}
	return provider.Finding{Check: checkName, Detail: "it serves in the remote namespace " + namespace}
}

func unreadable(err error) provider.Finding {
	return provider.Finding{Check: checkName, Warning: true, Detail: "cannot look for it: " + err.Error(), Fix: "check the remote cluster, and try again"}
}
