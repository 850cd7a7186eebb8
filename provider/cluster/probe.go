package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/auth/rbac/validation"
)

// Probe checks that the remote cluster answers, and grants all that the provider
// needs. It changes nothing.
func (o Options) Probe(ctx context.Context) error {
	remote, err := o.client()
	if err != nil {
		return err
	}
	defer remote.hangUp()
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()

	faults, err := o.lacking(ctx, remote)
	switch {
	case apierrors.IsUnauthorized(err):
		return fmt.Errorf("the remote cluster at %s refuses the credentials: renew those in VKUBELET_REMOTE_KUBECONFIG", remote.config.Host)
	case err != nil:
		return fmt.Errorf("cannot reach the remote cluster at %s: %w: check VKUBELET_REMOTE_KUBECONFIG and the network", remote.config.Host, err)
	case len(faults) == 0:
		return nil
	}
	return errors.New("the remote cluster does not grant all that is needed:\n  - " + strings.Join(faults, "\n  - "))
}

// CheckBalancer implements provider.Balancer.
func (c *cluster) CheckBalancer(ctx context.Context) error {
	s, _ := c.connected() // one that is away passes
	if s == nil {
		return nil
	}
	ctx, cancel := s.bind(ctx, openTimeout)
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

// lacking gives each fault with its remedy.
func (o Options) lacking(ctx context.Context, remote *client) (all []string, err error) {
	needs := []rights{podRights()}
	if o.LoadBalancers {
		needs = append(needs, balancerRights())
	}
	for _, needed := range needs {
		faults, err := remote.lacking(ctx, needed)
		if err != nil {
			return nil, err
		}
		for _, fault := range faults {
			all = append(all, fault+": "+needed.remedy)
		}
	}
	return all, nil
}

func (c *client) lacking(ctx context.Context, needed rights) ([]string, error) {
	lacking, err := c.denied(ctx, metav1.NamespaceAll, needed.cluster)
	if err != nil {
		return nil, err
	}
	faults := describeRules("cannot", lacking)
	// Credentials that have the namespaced rights everywhere need no role for them.
	fromRole, err := c.denied(ctx, metav1.NamespaceAll, needed.namespaced)
	if err != nil || len(fromRole) == 0 {
		return faults, err
	}
	if lacking, err = c.denied(ctx, metav1.NamespaceAll, bindingRules(needed.role)); err != nil || len(lacking) > 0 {
		return append(faults, describeRules("cannot", lacking)...), err
	}
	role, err := c.RbacV1().ClusterRoles().Get(ctx, needed.role, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return append(faults, "there is no ClusterRole "+needed.role), nil
	} else if err != nil {
		return nil, err
	}
	_, lacking = validation.Covers(role.Rules, fromRole)
	return append(faults, describeRules("the ClusterRole "+needed.role+" does not allow to", lacking)...), nil
}

// denied returns what the credentials lack in the namespace, as rules of one verb and resource.
func (c *client) denied(ctx context.Context, namespace string, rules []rbacv1.PolicyRule) ([]rbacv1.PolicyRule, error) {
	var lacking []rbacv1.PolicyRule
	for _, whole := range rules {
		for _, one := range validation.BreakdownRule(whole) {
			resource, subresource, _ := strings.Cut(one.Resources[0], "/")
			review, err := c.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
				Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &authorizationv1.ResourceAttributes{
					Verb: one.Verbs[0], Group: one.APIGroups[0], Resource: resource, Subresource: subresource,
					Namespace: namespace, Name: strings.Join(one.ResourceNames, ""),
				}},
			}, metav1.CreateOptions{})
			if err != nil {
				return nil, err
			}
			if !review.Status.Allowed {
				lacking = append(lacking, one)
			}
		}
	}
	return lacking, nil
}

// describeRules gives a line for each resource, whose rules stand together.
func describeRules(lead string, rules []rbacv1.PolicyRule) []string {
	resourceOf := func(r rbacv1.PolicyRule) string { return strings.TrimSuffix(r.Resources[0]+"."+r.APIGroups[0], ".") }
	var lines, verbs []string
	for i, one := range rules {
		verbs = append(verbs, one.Verbs[0])
		if i+1 == len(rules) || resourceOf(rules[i+1]) != resourceOf(one) {
			lines, verbs = append(lines, fmt.Sprintf("%s %s %s", lead, strings.Join(verbs, ", "), resourceOf(one))), nil
		}
	}
	return lines
}
