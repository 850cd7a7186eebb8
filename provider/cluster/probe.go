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

const (
	// namespaceRole is the ClusterRole that the agent takes in each of its namespaces.
	namespaceRole = "vkubelet-remote-namespace"
	applyManifest = "apply deploy/kubernetes/remote.yaml to the remote cluster, and use its ServiceAccount"
)

func rule(group, resources, verbs string, names ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: strings.Fields(resources), Verbs: strings.Fields(verbs), ResourceNames: names}
}

func clusterRules() []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{
		rule("", "nodes", "list watch"),
		rule("", "pods", "get list watch"),
		rule(metricsGroup, "pods", "list"),
		rule("", "namespaces", "get list watch create"),
	}
}

func bindingRules() []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{
		rule(rbacv1.GroupName, "rolebindings", "create"),
		rule(rbacv1.GroupName, "clusterroles", "get bind", namespaceRole),
	}
}

func namespaceRules() []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{
		rule("", "pods", "create patch delete"),
		rule("", "pods/ephemeralcontainers pods/resize", "patch"),
		rule("", "pods/log", "get"),
		rule("", "pods/exec pods/attach pods/portforward", "get create"),
		rule("", "configmaps secrets", "get list watch create update delete"),
		rule("", "events", "list watch"),
	}
}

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

	faults, err := remote.lackingRights(ctx)
	switch {
	case apierrors.IsUnauthorized(err):
		return fmt.Errorf("the remote cluster at %s refuses the credentials: renew those in VKUBELET_REMOTE_KUBECONFIG", remote.config.Host)
	case err != nil:
		return fmt.Errorf("cannot reach the remote cluster at %s: %w: check VKUBELET_REMOTE_KUBECONFIG and the network", remote.config.Host, err)
	case len(faults) == 0:
		return nil
	}
	report := "the remote cluster does not grant all that is needed:"
	return errors.New(report + "\n  - " + strings.Join(faults, ": "+applyManifest+"\n  - ") + ": " + applyManifest)
}

func (c *client) lackingRights(ctx context.Context) ([]string, error) {
	lacking, err := c.denied(ctx, clusterRules())
	if err != nil {
		return nil, err
	}
	faults := describeRules("cannot", lacking)
	// Credentials that have the namespaced rights everywhere need no role for them.
	fromRole, err := c.denied(ctx, namespaceRules())
	if err != nil || len(fromRole) == 0 {
		return faults, err
	}
	if lacking, err = c.denied(ctx, bindingRules()); err != nil || len(lacking) > 0 {
		return append(faults, describeRules("cannot", lacking)...), err
	}
	role, err := c.RbacV1().ClusterRoles().Get(ctx, namespaceRole, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return append(faults, "there is no ClusterRole "+namespaceRole), nil
	} else if err != nil {
		return nil, err
	}
	_, lacking = validation.Covers(role.Rules, fromRole)
	return append(faults, describeRules("the ClusterRole "+namespaceRole+" does not allow to", lacking)...), nil
}

// denied returns what the credentials lack across the cluster, as rules of one verb and resource.
func (c *client) denied(ctx context.Context, rules []rbacv1.PolicyRule) ([]rbacv1.PolicyRule, error) {
	var lacking []rbacv1.PolicyRule
	for _, whole := range rules {
		for _, one := range validation.BreakdownRule(whole) {
			resource, subresource, _ := strings.Cut(one.Resources[0], "/")
			review, err := c.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
				Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &authorizationv1.ResourceAttributes{
					Verb: one.Verbs[0], Group: one.APIGroups[0], Resource: resource, Subresource: subresource,
					Name: strings.Join(one.ResourceNames, ""),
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
