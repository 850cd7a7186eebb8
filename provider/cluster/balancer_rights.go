package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// serviceRole is the ClusterRole that the agent takes where it mirrors Services.
const serviceRole = "vkubelet-remote-load-balancer-namespace"

func balancerRights() rights {
	return rights{
		cluster:    []rbacv1.PolicyRule{rule("", "services", "get list watch")},
		namespaced: []rbacv1.PolicyRule{rule("", "services", "create update delete")},
		role:       serviceRole,
		remedy:     "apply deploy/kubernetes/remote-load-balancer.yaml to the remote cluster",
	}
}

// CheckBalancer implements provider.Balancer.
func (c *cluster) CheckBalancer(ctx context.Context) error {
	c.mu.Lock()
	s := c.session
	c.mu.Unlock()
	if s == nil {
		return nil
	}
	ctx, cancel := s.bind(ctx, openPatience)
	defer cancel()
	needed := balancerRights()
	faults, err := c.client.lacking(ctx, needed)
	if err != nil {
		c.host.Log.Warn("Cannot ask the remote cluster about the rights to its Services", "err", err)
	} else if len(faults) > 0 {
		return fmt.Errorf("in the remote cluster: %s: %s", strings.Join(faults, "; "), needed.remedy)
	}
	return nil
}

func (c *cluster) grantServices(ctx context.Context, namespace string) error {
	return c.takeRole(ctx, namespace, serviceRole, func() error {
		lacking, err := c.client.denied(ctx, namespace, balancerRights().namespaced)
		if len(lacking) > 0 {
			return apierrors.NewForbidden(v1.Resource("services"), "", errors.New(balancerRights().remedy))
		}
		return err
	})
}
