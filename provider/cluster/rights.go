package cluster

import (
	"context"
	"fmt"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/balancer"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const namespaceRole = "vkubelet-remote-namespace"

func podRights() remoteapi.Rights {
	return remoteapi.Rights{
		Cluster: []rbacv1.PolicyRule{
			remoteapi.Rule("", "nodes", "list watch"),
			remoteapi.Rule("", "pods", "get list watch"),
			remoteapi.Rule(metricsGroup, "pods", "list"),
			remoteapi.Rule("", "namespaces", "get list watch create"),
		},
		Namespaced: []rbacv1.PolicyRule{
			remoteapi.Rule("", "pods", "create patch delete"),
			remoteapi.Rule("", "pods/ephemeralcontainers pods/resize", "patch"),
			remoteapi.Rule("", "pods/log", "get"),
			remoteapi.Rule("", "pods/exec pods/attach pods/portforward", "get create"),
			remoteapi.Rule("", "configmaps secrets", "get list watch create update delete"),
			remoteapi.Rule("", "events", "list watch"),
		},
		Role:   namespaceRole,
		Remedy: "apply deploy/kubernetes/remote.yaml to the remote cluster, and use its ServiceAccount",
	}
}

// CheckBackend checks that the remote cluster answers, and grants all that the provider needs. It changes nothing.
func (s *Settings) CheckBackend(ctx context.Context) error {
	client, err := remoteapi.NewClient(s.remote)
	if err != nil {
		return err
	}
	defer client.CloseConnections()
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()

	needs := []remoteapi.Rights{podRights()}
	if s.loadBalancers {
		needs = append(needs, balancer.Rights())
	}
	var faults []error
	for _, needed := range needs {
		missing, err := client.MissingRights(ctx, needed)
		if apierrors.IsUnauthorized(err) {
			return fmt.Errorf("the remote cluster at %s refuses the credentials: %w", client.Config.Host,
				provider.Fix("renew those in VKUBELET_REMOTE_KUBECONFIG"))
		} else if err != nil {
			return fmt.Errorf("cannot reach the remote cluster at %s: %w: %w", client.Config.Host, err,
				provider.Fix("check VKUBELET_REMOTE_KUBECONFIG and the network"))
		}
		for _, right := range missing {
			faults = append(faults, fmt.Errorf("%s: %w", right, provider.Fix(needed.Remedy)))
		}
	}
	if len(faults) == 0 {
		return nil
	}
	return &provider.Problems{Summary: "the remote cluster does not grant all that is needed", List: faults}
}
