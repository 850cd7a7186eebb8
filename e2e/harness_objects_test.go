package e2e

import (
	"context"
	"errors"

	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
)

// setConfigMap creates or replaces a ConfigMap.
func (n *node) setConfigMap(name string, data map[string]string) {
	n.t.Helper()
	client, object := n.admin.CoreV1().ConfigMaps(n.Name), &v1.ConfigMap{ObjectMeta: named(name), Data: data}
	_, err := client.Update(n.t.Context(), object, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		_, err = client.Create(n.t.Context(), object, metav1.CreateOptions{})
	}
	check(n.t, err)
}

// setSecret creates or replaces a Secret.
func (n *node) setSecret(name string, data map[string]string) {
	n.t.Helper()
	client, object := n.admin.CoreV1().Secrets(n.Name), &v1.Secret{ObjectMeta: named(name), StringData: data}
	_, err := client.Update(n.t.Context(), object, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		_, err = client.Create(n.t.Context(), object, metav1.CreateOptions{})
	}
	check(n.t, err)
}

func ref(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }

func configMapVolume(name string) v1.VolumeSource {
	return v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: ref(name)}}
}

func secretVolume(name string) v1.VolumeSource {
	return v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: name}}
}

// grant binds a rule to a user, and waits until the API server applies it.
func (n *node) grant(user string, rule rbacv1.PolicyRule) {
	n.t.Helper()
	name := n.Name + "-" + rand.String(8)
	_, err := n.admin.RbacV1().ClusterRoles().Create(n.t.Context(),
		&rbacv1.ClusterRole{ObjectMeta: named(name), Rules: []rbacv1.PolicyRule{rule}}, metav1.CreateOptions{})
	check(n.t, err)
	_, err = n.admin.RbacV1().ClusterRoleBindings().Create(n.t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: named(name),
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: name},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: user}},
	}, metav1.CreateOptions{})
	check(n.t, err)
	eventually(n.t, "the grant to apply", func(ctx context.Context) error {
		review, err := n.admin.AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorizationv1.SubjectAccessReview{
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
