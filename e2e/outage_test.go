package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestPitfallAPIServerIsAwayWhenAPodEnds(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("ending", "note pid $$; await done; exit 8"))
	restarting := n.Pod("restarting", `[ -e "$SCRATCH/crashed" ] || { await done; note crashed yes; exit 1; }; note again yes; `+harness.Idle)
	restarting.Spec.RestartPolicy = v1.RestartPolicyAlways
	restarting = n.Run(restarting)
	pid := n.PID("pid")

	n.Proxy.Cut()
	n.Release("done")
	n.AwaitDeath(pid)
	n.Notes("again", 1) // Restarts need no API server.
	awaitRefusals(n)
	n.Proxy.Restore()
	expect.Equal(t, "ending", endingOf(n.Await(pod, "finish", harness.Finished)), "Error 8")
	n.Await(restarting, "report its restart", harness.Restarted)
}

// It is not parallel, because every test would feel it: it runs before the others.
func TestAgentRidesOutARestartOfTheAPIServer(t *testing.T) {
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("ending", "note pid $$; await done"))
	pid := n.PID("pid")
	harness.Suite.Cluster.StopAPIServer()
	func() {
		defer func() { expect.NoError(t, harness.Suite.Cluster.StartAPIServer(t.Context())) }()
		n.Release("done")
		n.AwaitDeath(pid)
	}()
	t.Parallel()
	expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
	expect.Equal(t, "a later pod's output", n.Output(n.Pod("later", "echo fine")), "fine\n")
}

func TestPitfallRejectedStatusWriteNeverBlocksCleanUp(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	deleted := n.Run(n.Pod("deleted", "note deleted $$; "+harness.Idle))
	kept := n.Run(n.Pod("kept", "note kept $$; await done; exit 8"))
	deletedPID, keptPID := n.PID("deleted"), n.PID("kept")

	policy := fmt.Sprintf(`
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: %[1]s}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}]
  validations: [{expression: "false", message: no status writes}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: %[1]s}
spec: {policyName: %[1]s, validationActions: [Deny]}
`, n.Name)
	create := n.Command("create", "--validate=false", "--filename=-")
	create.Stdin = strings.NewReader(policy)
	harness.Succeed(t, create)
	expect.Eventually(t, "the policy to apply", func(ctx context.Context) error {
		_, err := n.Pods.Patch(ctx, kept.Name, types.MergePatchType, []byte(`{"status": {"message": "trial"}}`),
			metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}, "status")
		if !strings.Contains(fmt.Sprint(err), "no status writes") {
			return errors.Join(errors.New("the write was not denied"), err)
		}
		return nil
	})

	n.Release("done")
	n.AwaitDeath(keptPID)
	n.Delete(deleted)
	n.AwaitDeath(deletedPID)
	n.AwaitGone(deleted)
	awaitNoTraces(n, deleted)

	n.Kubectl("delete", "validatingadmissionpolicybinding", n.Name)
	// The phase may get through one write ahead of the containers' states.
	n.PodHistory.Await(t, "the refused status to be written", func(v harness.Version[*v1.Pod]) bool {
		return v.Object.UID == kept.UID && harness.Finished(v.Object) && endingOf(v.Object) == "Error 8"
	})
}

func TestPitfallPodsMarkedNotReadyDuringAnOutageAreRepaired(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("steady", harness.Idle))
	n.Proxy.Cut()
	// The real node controller does this, after its grace period of 50 seconds.
	n.Await(pod, "be marked not Ready", harness.NotReady)
	n.Proxy.Restore()
	n.AwaitNode("be Ready", func(node *v1.Node) bool { return harness.NodeCondition(node, v1.NodeReady).Status == v1.ConditionTrue })
	expect.Equal(t, "the container", harness.StatusOf(n.Await(pod, "be Ready", harness.Ready), "main"), harness.StatusOf(pod, "main"))
}
