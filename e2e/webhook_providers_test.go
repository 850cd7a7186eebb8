package e2e

import (
	"context"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// debugDryly adds an ephemeral container, given in JSON, in a dry run.
func debugDryly(ctx context.Context, n *harness.Node, pod *v1.Pod, container string) error {
	_, err := n.Pods.Patch(ctx, pod.Name, types.StrategicMergePatchType, []byte(`{"spec":{"ephemeralContainers":[`+container+`]}}`),
		metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}, "ephemeralcontainers")
	return err
}

func awaitDebugDenial(n *harness.Node, pod *v1.Pod, container, part string) {
	n.T.Helper()
	expect.Eventually(n.T, "the refusal of a debug container", func(ctx context.Context) error {
		return harness.RefusedWith(debugDryly(ctx, n, pod, container), part)
	})
}

func TestWebhookOfAClusterNode(t *testing.T) {
	t.Parallel()
	n := startWebhook(harness.StartRemote(t).NewHome())
	n.RefusedAtApply(podWithClaim(n, "db"), claimField)
	web := n.Run(n.Pod("web", harness.Idle))
	expect.NoError(t, debugDryly(t.Context(), n, web, `{"name":"debug","image":"none"}`))
	awaitDebugDenial(n, web, `{"name":"debug","image":"none","securityContext":{"privileged":true}}`, "spec.ephemeralContainers[0].securityContext.privileged")
}

func pluginRefusesAtApply(_ *testing.T, rig *pluginRig) {
	n := startWebhook(rig.Node)
	n.RefusedAtApply(podWithClaim(n, "db"), claimField)
	awaitDebugDenial(n, n.Run(n.Pod("job", harness.Idle)), `{"name":"debug","image":"none"}`, "a plugin cannot add a container")
}
