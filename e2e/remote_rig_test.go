package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// A twin is the remote pod that stands for a home pod.

func evictTwin(r *harness.Remote, twin *v1.Pod) {
	t := r.Worker.T
	t.Helper()
	expect.NoError(t, r.Worker.Admin.CoreV1().Pods(twin.Namespace).EvictV1(t.Context(),
		&policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: twin.Namespace, Name: twin.Name}}))
}

func deleteTwin(r *harness.Remote, twin *v1.Pod) {
	t := r.Worker.T
	t.Helper()
	expect.NoError(t, r.Worker.Admin.CoreV1().Pods(twin.Namespace).Delete(t.Context(), twin.Name, metav1.DeleteOptions{}))
}

func awaitTwinGone(r *harness.Remote, home *v1.Pod) {
	r.Worker.T.Helper()
	r.Pods.Await(r.Worker.T, "the twin of pod "+home.Name+" to go", func(v harness.Version[*v1.Pod]) bool {
		return v.Gone && harness.Marked(v.Object, string(home.UID))
	})
}

// remoteContents lists a remote namespace, but for what its own cluster put there.
type remoteContents struct {
	pods       []v1.Pod
	secrets    []v1.Secret
	configMaps []v1.ConfigMap
}

func contentsOf(ctx context.Context, r *harness.Remote, namespace string) (remoteContents, error) {
	core := r.Worker.Admin.CoreV1()
	pods, podErr := core.Pods(namespace).List(ctx, metav1.ListOptions{})
	secrets, secretErr := core.Secrets(namespace).List(ctx, metav1.ListOptions{})
	configMaps, err := core.ConfigMaps(namespace).List(ctx, metav1.ListOptions{FieldSelector: "metadata.name!=kube-root-ca.crt"})
	if err := errors.Join(podErr, secretErr, err); err != nil {
		return remoteContents{}, err
	}
	return remoteContents{pods.Items, secrets.Items, configMaps.Items}, nil
}

func (c remoteContents) objects() (all []metav1.Object) {
	for i := range c.pods {
		all = append(all, &c.pods[i])
	}
	for i := range c.secrets {
		all = append(all, &c.secrets[i])
	}
	for i := range c.configMaps {
		all = append(all, &c.configMaps[i])
	}
	return all
}

// holds reports whether a Secret or a ConfigMap has the value under some key.
func (c remoteContents) holds(value string) bool {
	var values []string
	for _, secret := range c.secrets {
		for _, data := range secret.Data {
			values = append(values, string(data))
		}
	}
	for _, configMap := range c.configMaps {
		for _, data := range configMap.Data {
			values = append(values, data)
		}
	}
	return slices.Contains(values, value)
}

func readRemote(r *harness.Remote, namespace string) remoteContents {
	t := r.Worker.T
	t.Helper()
	contents, err := contentsOf(t.Context(), r, namespace)
	expect.NoError(t, err)
	return contents
}

func awaitRemoteClean(r *harness.Remote, namespace string) {
	r.Worker.T.Helper()
	expect.Eventually(r.Worker.T, "remote namespace "+namespace+" to be empty", func(ctx context.Context) error {
		contents, err := contentsOf(ctx, r, namespace)
		for _, object := range contents.objects() {
			err = errors.Join(err, fmt.Errorf("%T %s is left", object, object.GetName()))
		}
		return err
	})
}
