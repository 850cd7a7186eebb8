package harness

import (
	"context"
	"errors"

	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

// SetConfigMap creates or replaces a ConfigMap.
func (n *Node) SetConfigMap(name string, data map[string]string) {
	n.T.Helper()
	client, object := n.Admin.CoreV1().ConfigMaps(n.Name), &v1.ConfigMap{ObjectMeta: Named(name), Data: data}
	_, err := client.Update(n.T.Context(), object, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		_, err = client.Create(n.T.Context(), object, metav1.CreateOptions{})
	}
	expect.NoError(n.T, err)
}

// SetSecret creates or replaces a Secret.
func (n *Node) SetSecret(name string, data map[string]string) {
	n.T.Helper()
	client, object := n.Admin.CoreV1().Secrets(n.Name), &v1.Secret{ObjectMeta: Named(name), StringData: data}
	_, err := client.Update(n.T.Context(), object, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		_, err = client.Create(n.T.Context(), object, metav1.CreateOptions{})
	}
	expect.NoError(n.T, err)
}

func Ref(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }

func ConfigMapVolume(name string) v1.VolumeSource {
	return v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: Ref(name)}}
}

func SecretVolume(name string) v1.VolumeSource {
	return v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: name}}
}

// Grant binds a rule to a user, and waits until the API server applies it.
func (n *Node) Grant(user string, rule rbacv1.PolicyRule) {
	n.T.Helper()
	name := n.Name + "-" + rand.String(8)
	_, err := n.Admin.RbacV1().ClusterRoles().Create(n.T.Context(),
		&rbacv1.ClusterRole{ObjectMeta: Named(name), Rules: []rbacv1.PolicyRule{rule}}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	_, err = n.Admin.RbacV1().ClusterRoleBindings().Create(n.T.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: Named(name),
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: name},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: user}},
	}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	expect.Eventually(n.T, "the grant to apply", func(ctx context.Context) error {
		review, err := n.Admin.AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorizationv1.SubjectAccessReview{
			Spec: authorizationv1.SubjectAccessReviewSpec{User: user, ResourceAttributes: &authorizationv1.ResourceAttributes{
				Verb: rule.Verbs[0], Group: rule.APIGroups[0], Resource: rule.Resources[0], Name: n.Name,
			}},
		}, metav1.CreateOptions{})
		if err == nil && !review.Status.Allowed {
			return errors.New("denied")
		}
		return err
	})
}
