package e2e

import (
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestHungKeeperIsReportedAndHoldsUpOnlyWhatNeedsIt(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_POD_SYNC_WORKERS=1")
	done := n.Await(n.Create(n.Pod("done", "true")), "finish", harness.Finished)
	n.Release("healthy")
	probed := n.Pod("probed", harness.Idle)
	harness.MainOf(probed).ReadinessProbe = probe(fileExists(n.Scratch("healthy")), 1)
	probed = n.Run(probed)

	keeper, err := n.Keeper()
	expect.NoError(t, err)
	expect.NoError(t, keeper.Suspend())
	defer func() { _ = keeper.Resume() }()
	n.Delete(done)
	n.AwaitGone(done)
	expect.NoError(t, os.Remove(n.Scratch("healthy")))
	n.Await(probed, "fail its probe", harness.NotReady)

	waiting := n.Create(n.Pod("waiting", harness.Idle))
	ready := func(status v1.ConditionStatus) func(*v1.Node) bool {
		return func(node *v1.Node) bool { return harness.NodeCondition(node, v1.NodeReady).Status == status }
	}
	expect.Contains(t, "the Node's message", harness.NodeCondition(n.AwaitNode("be NotReady", ready(v1.ConditionFalse)), v1.NodeReady).Message, "keeper")
	expect.Contains(t, "the pod's event", n.AwaitEvent(waiting, "Failed").Message, "keeper")

	expect.NoError(t, keeper.Resume())
	n.AwaitNode("be Ready", ready(v1.ConditionTrue))
	expect.Equal(t, "restarted", harness.Restarted(n.Await(waiting, "start", harness.Ready)), false)
}
