package cluster

import (
	"context"
	"errors"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
)

// regrant passes err on, and if that is a refusal prepares the next try: someone may have deleted the binding.
func (c *cluster) regrant(ctx context.Context, s *session, namespace string, err error) error {
	if apierrors.IsForbidden(err) && c.spaceOf(s, namespace) != nil {
		return errors.Join(err, c.grant(ctx, namespace))
	}
	return err
}

// grant takes the role that pods need in a namespace of ours.
func (c *cluster) grant(ctx context.Context, namespace string) error {
	ctx, cancel := context.WithTimeout(ctx, jobTimeout)
	defer cancel()
	return c.takeRole(ctx, namespace, namespaceRole, func() error {
		if _, err := c.client.CoreV1().Secrets(namespace).Get(ctx, namespaceRole, metav1.GetOptions{}); !isAbsent(err) {
			return err
		}
		return nil
	})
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

// takeRole binds a role in a namespace of ours, unless try finds that the credentials have its rights there already.
func (c *cluster) takeRole(ctx context.Context, namespace, role string, try func() error) error {
	if err := try(); !apierrors.IsForbidden(err) {
		return err
	}
	self, err := c.client.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	user := self.Status.UserInfo.Username
	binding := &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: hashedName(role, user), Labels: c.owner.mark()},
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: role},
		Subjects:   []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.UserKind, Name: user}},
	}
	// The server's admission and authorization hear of a new namespace and binding a moment later.
	patience := retry.DefaultBackoff
	patience.Factor, patience.Steps = 2, 9
	return retry.OnError(patience, func(err error) bool { return apierrors.IsForbidden(err) || apierrors.IsNotFound(err) }, func() error {
		if _, err := c.client.RbacV1().RoleBindings(namespace).Create(ctx, binding, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
		return try()
	})
}
