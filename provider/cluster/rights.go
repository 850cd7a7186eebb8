package cluster

import (
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
)

// The agent takes these ClusterRoles in its namespaces: one in each, and one where it mirrors Services.
const (
	namespaceRole = "vkubelet-remote-namespace"
	serviceRole   = "vkubelet-remote-load-balancer-namespace"
)

// rights are what one manifest grants: the namespaced ones through a role that the agent binds to itself.
type rights struct {
	cluster, namespaced []rbacv1.PolicyRule
	role, remedy        string
}

func podRights() rights {
	return rights{
		cluster: []rbacv1.PolicyRule{
			rule("", "nodes", "list watch"),
			rule("", "pods", "get list watch"),
			rule(metricsGroup, "pods", "list"),
			rule("", "namespaces", "get list watch create"),
		},
		namespaced: []rbacv1.PolicyRule{
			rule("", "pods", "create patch delete"),
			rule("", "pods/ephemeralcontainers pods/resize", "patch"),
			rule("", "pods/log", "get"),
			rule("", "pods/exec pods/attach pods/portforward", "get create"),
			rule("", "configmaps secrets", "get list watch create update delete"),
			rule("", "events", "list watch"),
		},
		role:   namespaceRole,
		remedy: "apply deploy/kubernetes/remote.yaml to the remote cluster, and use its ServiceAccount",
	}
}

func balancerRights() rights {
	return rights{
		cluster:    []rbacv1.PolicyRule{rule("", "services", "get list watch")},
		namespaced: []rbacv1.PolicyRule{rule("", "services", "create update delete")},
		role:       serviceRole,
		remedy:     "apply deploy/kubernetes/remote-load-balancer.yaml to the remote cluster",
	}
}

func bindingRules(role string) []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{
		rule(rbacv1.GroupName, "rolebindings", "create"),
		rule(rbacv1.GroupName, "clusterroles", "get bind", role),
	}
}

func rule(group, resources, verbs string, names ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: strings.Fields(resources), Verbs: strings.Fields(verbs), ResourceNames: names}
}
