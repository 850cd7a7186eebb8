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
)

func TestPitfallAPIServerIsAwayWhenAPodEnds(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.run(n.pod("ending", "note pid $$; await done; exit 8"))
	restarting := n.pod("restarting", `[ -e "$SCRATCH/crashed" ] || { await done; note crashed yes; exit 1; }; note again yes; `+idle)
	restarting.Spec.RestartPolicy = v1.RestartPolicyAlways
	restarting = n.run(restarting)
	pid := n.pid("pid")

	n.proxy.cut()
	n.release("done")
	n.awaitDeath(pid)
	n.notes("again", 1) // Restarts need no API server.
	n.awaitRefusals()
	n.proxy.restore()
	equal(t, "ending", ending(statusOf(n.await(pod, "finish", finished), "main").State), "Error 8")
	n.await(restarting, "report its restart", restarted)
}

// It is not parallel, because every test would feel it: it runs before the others.
func TestAgentRidesOutARestartOfTheAPIServer(t *testing.T) {
	n := startNode(t)
	pod := n.run(n.pod("ending", "note pid $$; await done"))
	pid := n.pid("pid")
	suite.cluster.StopAPIServer()
	func() {
		defer func() { check(t, suite.cluster.StartAPIServer(t.Context())) }()
		n.release("done")
		n.awaitDeath(pid)
	}()
	t.Parallel()
	equal(t, "phase", n.await(pod, "finish", finished).Status.Phase, v1.PodSucceeded)
	equal(t, "a later pod's output", n.output(n.pod("later", "echo fine")), "fine\n")
}

func TestPitfallRejectedStatusWriteNeverBlocksCleanUp(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	deleted := n.run(n.pod("deleted", "note deleted $$; "+idle))
	kept := n.run(n.pod("kept", "note kept $$; await done; exit 8"))
	deletedPID, keptPID := n.pid("deleted"), n.pid("kept")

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
	create := n.command("create", "--validate=false", "--filename=-")
	create.Stdin = strings.NewReader(policy)
	succeed(t, create)
	eventually(t, "the policy to apply", func(ctx context.Context) error {
		_, err := n.pods.Patch(ctx, kept.Name, types.MergePatchType, []byte(`{"status": {"message": "trial"}}`),
			metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}, "status")
		if !strings.Contains(fmt.Sprint(err), "no status writes") {
			return errors.Join(errors.New("the write was not denied"), err)
		}
		return nil
	})

	n.release("done")
	n.awaitDeath(keptPID)
	n.delete(deleted)
	n.awaitDeath(deletedPID)
	n.awaitGone(deleted)
	n.awaitNoTraces(deleted)

	n.kubectl("delete", "validatingadmissionpolicybinding", n.Name)
	// The phase may get through one write ahead of the containers' states.
	n.podHistory.await(t, "the refused status to be written", func(v version[*v1.Pod]) bool {
		return v.object.UID == kept.UID && finished(v.object) && ending(statusOf(v.object, "main").State) == "Error 8"
	})
}

func TestPitfallPodsMarkedNotReadyDuringAnOutageAreRepaired(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.run(n.pod("steady", idle))
	n.proxy.cut()
	// The real node controller does this, after its grace period of 50 seconds.
	n.await(pod, "be marked not Ready", notReady)
	n.proxy.restore()
	n.awaitNode("be Ready", func(node *v1.Node) bool { return nodeCondition(node, v1.NodeReady).Status == v1.ConditionTrue })
	equal(t, "the container", statusOf(n.await(pod, "be Ready", ready), "main"), statusOf(pod, "main"))
}
