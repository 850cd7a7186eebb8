package e2e

import (
	"context"
	"errors"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestRemoteFinishedPodIsRemovedAfterItsRoleBindingWas(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n := r.StartHome()
	pod := n.Await(n.Create(n.Pod("done", "true")), "finish", harness.Finished)
	namespace := r.AwaitTwin(t, pod, "finish", harness.Finished).Namespace
	asAgent, err := kubernetes.NewForConfig(r.Config)
	expect.NoError(t, err)

	expect.Eventually(t, "the agent to lose its rights", func(ctx context.Context) error {
		if err := r.Worker.Admin.RbacV1().RoleBindings(namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}); err != nil {
			return err
		}
		if _, err := asAgent.CoreV1().Secrets(namespace).List(ctx, metav1.ListOptions{}); !apierrors.IsForbidden(err) {
			return errors.Join(errors.New("listing Secrets is not forbidden"), err)
		}
		return nil
	})
	n.Delete(pod)
	n.AwaitGone(pod)
	awaitRemoteClean(r, namespace)
}
