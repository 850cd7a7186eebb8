package remoteapi

import (
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
	"k8s.io/component-helpers/auth/rbac/validation"
)

// Rights are what one manifest grants in the remote cluster.
type Rights struct {
	Cluster, Namespaced []rbacv1.PolicyRule
	// Role is the ClusterRole with the Namespaced rules. The agent binds it to itself in its namespaces.
	Role string
	// Remedy tells the operator how to grant the rights.
	Remedy string
}

// Rule takes resources and verbs as words separated by spaces.
func Rule(group, resources, verbs string, names ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: strings.Fields(resources), Verbs: strings.Fields(verbs), ResourceNames: names}
}

// MissingRights describes what the credentials neither have nor can get by binding the role.
func (c *Client) MissingRights(ctx context.Context, needed Rights) ([]string, error) {
	denied, err := c.Denied(ctx, metav1.NamespaceAll, needed.Cluster)
	if err != nil {
		return nil, err
	}
	missing := describeRules("cannot", denied)
	// Credentials that have the namespaced rights everywhere need no role for them.
	fromRole, err := c.Denied(ctx, metav1.NamespaceAll, needed.Namespaced)
	if err != nil || len(fromRole) == 0 {
		return missing, err
	}
	toBind := []rbacv1.PolicyRule{Rule(rbacv1.GroupName, "rolebindings", "create"), Rule(rbacv1.GroupName, "clusterroles", "get bind", needed.Role)}
	if denied, err = c.Denied(ctx, metav1.NamespaceAll, toBind); err != nil || len(denied) > 0 {
		return append(missing, describeRules("cannot", denied)...), err
	}
	role, err := c.rbac.ClusterRoles().Get(ctx, needed.Role, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return append(missing, "there is no ClusterRole "+needed.Role), nil
	} else if err != nil {
		return nil, err
	}
	_, denied = validation.Covers(role.Rules, fromRole)
	return append(missing, describeRules("the ClusterRole "+needed.Role+" does not allow to", denied)...), nil
}

// reviewsAtOnce is how many rights are asked about at a time. There are dozens, and the remote cluster may be far away.
const reviewsAtOnce = 16

// Denied returns what the credentials may not do in the namespace, as rules of one verb and resource each.
func (c *Client) Denied(ctx context.Context, namespace string, wholeRules []rbacv1.PolicyRule) (denied []rbacv1.PolicyRule, _ error) {
	var rules []rbacv1.PolicyRule
	for _, whole := range wholeRules {
		rules = append(rules, validation.BreakdownRule(whole)...)
	}
	allowed := make([]bool, len(rules))
	asking, ctx := errgroup.WithContext(ctx)
	asking.SetLimit(reviewsAtOnce)
	for i, rule := range rules {
		asking.Go(func() (err error) {
			allowed[i], err = c.allows(ctx, namespace, rule)
			return err
		})
	}
	if err := asking.Wait(); err != nil {
		return nil, err
	}
	for i, rule := range rules {
		if !allowed[i] {
			denied = append(denied, rule)
		}
	}
	return denied, nil
}

func (c *Client) allows(ctx context.Context, namespace string, rule rbacv1.PolicyRule) (bool, error) {
	resource, subresource, _ := strings.Cut(rule.Resources[0], "/")
	review, err := c.authorization.SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
		Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &authorizationv1.ResourceAttributes{
			Verb: rule.Verbs[0], Group: rule.APIGroups[0], Resource: resource, Subresource: subresource,
			Namespace: namespace, Name: strings.Join(rule.ResourceNames, ""),
		}},
	}, metav1.CreateOptions{})
	return err == nil && review.Status.Allowed, err
}

// describeRules gives a line for each resource. The rules for one resource must be adjacent.
func describeRules(lead string, rules []rbacv1.PolicyRule) []string {
	resourceOf := func(r rbacv1.PolicyRule) string { return strings.TrimSuffix(r.Resources[0]+"."+r.APIGroups[0], ".") }
	var lines, verbs []string
	for i, rule := range rules {
		verbs = append(verbs, rule.Verbs[0])
		if i+1 == len(rules) || resourceOf(rules[i+1]) != resourceOf(rule) {
			lines = append(lines, fmt.Sprintf("%s %s %s", lead, strings.Join(verbs, ", "), resourceOf(rule)))
			verbs = nil
		}
	}
	return lines
}

// EnsureRole binds the ClusterRole to the client's user in the namespace if check returns Forbidden,
// and then waits until check passes.
func (c *Client) EnsureRole(ctx context.Context, owner Owner, namespace, role string, check func() error) error {
	if err := check(); !apierrors.IsForbidden(err) {
		return err
	}
	self, err := c.authentication.SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	user := self.Status.UserInfo.Username
	binding := &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: HashedName(role, user), Labels: owner.Labels()},
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: role},
		Subjects:   []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.UserKind, Name: user}},
	}
	// The server's admission and authorization see a new namespace or binding only a moment later.
	backoff := wait.Backoff{Duration: 10 * time.Millisecond, Factor: 2, Jitter: 0.1, Steps: 9}
	return retry.OnError(backoff, func(err error) bool { return apierrors.IsForbidden(err) || apierrors.IsNotFound(err) }, func() error {
		if _, err := c.rbac.RoleBindings(namespace).Create(ctx, binding, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
		return check()
	})
}
