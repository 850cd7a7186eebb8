package harness

import (
	"context"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

// RefusedAtApply expects the node to refuse the pod for the field, and its webhook
// to deny it in the same words, which it returns.
func (n *Node) RefusedAtApply(pod *v1.Pod, field string) (words string) {
	n.T.Helper()
	// A controller's pod passes the webhook, and so gets the node's own refusal.
	owned := pod.DeepCopy()
	owned.Name += "-owned"
	owned.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: n.Name, UID: n.Object().UID, Controller: new(true)}}
	words = n.AwaitEvent(n.Create(owned), "UnsupportedField").Message
	expect.Contains(n.T, "the node's refusal", words, field)
	n.AwaitDenial(pod, "cannot run this: "+words)
	return words
}

// AwaitDenial repeats a dry run, since the API server takes a moment to learn of a webhook.
func (n *Node) AwaitDenial(pod *v1.Pod, part string) {
	n.T.Helper()
	expect.Eventually(n.T, "the pod to be denied", func(ctx context.Context) error {
		_, err := n.Pods.Create(ctx, pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return RefusedWith(err, part)
	})
}

// RefusedWith returns nil if err has the part in its text.
func RefusedWith(err error, part string) error {
	if got := fmt.Sprint(err); !strings.Contains(got, part) {
		return fmt.Errorf("got %s, want a refusal with %q", got, part)
	}
	return nil
}
