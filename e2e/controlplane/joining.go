package controlplane

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
)

// CAHash is the one that kubeadm would print.
func (c *ControlPlane) CAHash() string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(c.ServerCA.cert.RawSubjectPublicKeyInfo))
}

// NewToken makes a bootstrap token for a group whose name starts with system:bootstrappers:.
func (c *ControlPlane) NewToken(ctx context.Context, group string) (string, error) {
	random := strings.ToLower(rand.Text())
	id, secret := random[:6], random[6:22]
	_, err := c.Client.CoreV1().Secrets(metav1.NamespaceSystem).Create(ctx, &v1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "bootstrap-token-" + id},
		Type:       v1.SecretTypeBootstrapToken,
		StringData: map[string]string{
			"token-id": id, "token-secret": secret, "auth-extra-groups": group,
			"usage-bootstrap-authentication": "true", "usage-bootstrap-signing": "true",
		},
	}, metav1.CreateOptions{})
	return id + "." + secret, err
}

// PublishClusterInfo lets anyone read the cluster's authority, as kubeadm does. It may be repeated.
func (c *ControlPlane) PublishClusterInfo(ctx context.Context) error {
	content, err := clientcmd.Write(api.Config{
		Clusters: map[string]*api.Cluster{"": {Server: "https://" + c.Address, CertificateAuthorityData: c.ServerCA.PEM}},
	})
	if err != nil {
		return err
	}
	named, rbac := metav1.ObjectMeta{Name: "cluster-info"}, c.Client.RbacV1()
	_, infoErr := c.Client.CoreV1().ConfigMaps(metav1.NamespacePublic).Create(ctx, &v1.ConfigMap{
		ObjectMeta: named, Data: map[string]string{"kubeconfig": string(content)},
	}, metav1.CreateOptions{})
	_, roleErr := rbac.Roles(metav1.NamespacePublic).Create(ctx, &rbacv1.Role{
		ObjectMeta: named,
		Rules:      []rbacv1.PolicyRule{{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{"configmaps"}, ResourceNames: []string{named.Name}}},
	}, metav1.CreateOptions{})
	_, bindingErr := rbac.RoleBindings(metav1.NamespacePublic).Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: named,
		RoleRef:    rbacv1.RoleRef{Kind: "Role", Name: named.Name},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: "system:anonymous"}},
	}, metav1.CreateOptions{})
	for _, err := range []error{infoErr, roleErr, bindingErr} {
		if err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
	}
	return nil
}
