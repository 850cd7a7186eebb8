package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	shortToleration = 1 * time.Second
	// monitorPeriod is how often the node controller looks for nodes to evict from.
	monitorPeriod = 5 * time.Second
)

// impatient pods are evicted as soon as their Node is anything but Ready.
func impatient(pod *v1.Pod) *v1.Pod {
	for _, key := range []string{v1.TaintNodeNotReady, v1.TaintNodeUnreachable} {
		pod.Spec.Tolerations = append(pod.Spec.Tolerations, v1.Toleration{
			Key: key, Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute, TolerationSeconds: new(int64(shortToleration.Seconds())),
		})
	}
	return pod
}

func cutOff(node *v1.Node) bool {
	return harness.NodeCondition(node, v1.NodeNetworkUnavailable).Status == v1.ConditionTrue &&
		slices.ContainsFunc(node.Spec.Taints, func(taint v1.Taint) bool { return taint.Key == v1.TaintNodeNetworkUnavailable })
}

func TestPitfallRemoteOutageStopsSchedulingAndCostsNoPod(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n := r.StartHome()
	steady := n.Run(impatient(n.Pod("steady", "note starts steady; "+harness.Idle)))
	ending := n.Run(impatient(n.Pod("ending", "note starts ending; await done; exit 8")))
	doomed := n.Run(n.Pod("doomed", "note starts doomed; note pid $$; "+harness.Idle))
	doomedPID := n.PID("pid")
	before, healthy := n.Object(), len(n.NodeHistory.All())

	r.Link.Cut()
	condition := harness.NodeCondition(n.AwaitNode("be cut off", cutOff), v1.NodeNetworkUnavailable)
	expect.Equal(t, "the condition's reason", condition.Reason, "RemoteUnreachable")
	expect.Contains(t, "the condition's message", condition.Message, r.Link.Address)
	n.Release("done")
	n.Delete(doomed)
	bound := n.Create(impatient(n.Pod("bound", "note starts bound")))

	n.Kill()
	n.Start()
	queued := n.Create(scheduled(n, n.Pod("queued", "note starts queued")))
	n.AwaitEvent(queued, "FailedScheduling")
	// A live Lease also shows that a longer outage would not make the Node Unknown.
	past := time.Now().Add(monitorPeriod + shortToleration)
	n.AwaitLease("be renewed past the pods' toleration", func(lease *coordinationv1.Lease) bool { return lease.Spec.RenewTime.After(past) })
	during := n.Object()
	expect.Equal(t, "cut off after a restart", cutOff(during), true)
	expect.Equal(t, "capacity after a restart", during.Status.Capacity, before.Status.Capacity)
	expect.Equal(t, "allocatable after a restart", during.Status.Allocatable, before.Status.Allocatable)
	expect.Equal(t, "the queued pod's node", n.Get(queued).Spec.NodeName, "")
	expect.Equal(t, "the bound pod's phase", n.Get(bound).Status.Phase, v1.PodPending)
	expect.Equal(t, "the phase of a deleted pod that still runs", n.Get(doomed).Status.Phase, v1.PodRunning)

	r.Link.Restore()
	n.AwaitNode("take pods again", func(node *v1.Node) bool {
		return harness.NodeCondition(node, v1.NodeNetworkUnavailable).Status != v1.ConditionTrue
	})
	expect.Equal(t, "an exit during the outage", endingOf(n.Await(ending, "finish", harness.Finished)), "Error 8")
	for _, pod := range []*v1.Pod{bound, queued} {
		expect.Equal(t, "the end of pod "+pod.Name, endingOf(n.Await(pod, "finish", harness.Finished)), "Completed 0")
	}
	n.AwaitGone(doomed)
	n.AwaitDeath(doomedPID)
	expect.Equal(t, "exec after the outage", n.Kubectl("exec", steady.Name, "--", "echo", "back"), "back\n")
	expect.Equal(t, "starts", slices.Sorted(slices.Values(n.Notes("starts", 5))), []string{"bound", "doomed", "ending", "queued", "steady"})
	expectUndisturbed(n, steady)
	for i, v := range n.NodeHistory.All()[healthy:] {
		expect.Equal(t, fmt.Sprint("Ready in version ", i, " of the Node"), harness.NodeCondition(v.Object, v1.NodeReady).Status, v1.ConditionTrue)
		expect.Equal(t, fmt.Sprint("room in version ", i, " of the Node"), v.Object.Status.Allocatable.Pods().IsZero(), false)
	}
}

// expectUndisturbed checks that a pod has been Ready, in one container, since it first was.
func expectUndisturbed(n *harness.Node, pod *v1.Pod) {
	n.T.Helper()
	versions := append(n.PodHistory.Of(pod.UID), n.Get(pod))
	for _, v := range versions[slices.IndexFunc(versions, harness.Ready):] {
		if !harness.Ready(v) || v.DeletionTimestamp != nil || harness.StatusOf(v, "main").ContainerID != harness.StatusOf(pod, "main").ContainerID {
			n.T.Errorf("pod %s was disturbed (deleted at: %v): %v", pod.Name, v.DeletionTimestamp, &v.Status)
			return
		}
	}
}

func TestRemotePodThatIsTakenAwayIsReportedAndNeverRunAgain(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n := r.StartHome()
	type victim struct{ home, twin *v1.Pod }
	start := func(name string) victim {
		pod := n.Pod(name, `trap "exit 9" TERM; note `+name+` started; idle`)
		pod.Spec.RestartPolicy = v1.RestartPolicyAlways
		pod = n.Run(pod)
		n.Notes(name, 1)
		return victim{pod, r.AwaitTwin(t, pod, "be Ready", harness.Ready)}
	}
	evicted, deleted, unseen, drained := start("evicted"), start("deleted"), start("unseen"), start("drained")
	finishing := n.Run(n.Pod("finishing", "await done; exit 4"))
	orphan := start("orphan")

	evictTwin(r, evicted.twin)
	pod := n.Await(evicted.home, "finish", harness.Finished)
	expect.Equal(t, "the evicted pod", fmt.Sprint(pod.Status.Phase, " ", endingOf(pod)), "Failed Error 9")
	expect.Equal(t, "the evicted pod's reason", pod.Status.Reason, "Evicted")
	deleteTwin(r, deleted.twin)
	pod = n.Await(deleted.home, "finish", harness.Finished)
	expect.Equal(t, "the deleted pod", fmt.Sprint(pod.Status.Phase, " ", endingOf(pod)), "Failed Error 9")
	expect.Equal(t, "the deleted pod's reason", pod.Status.Reason, "RemotePodDeleted")

	n.Kill()
	deleteTwin(r, unseen.twin)
	evictTwin(r, drained.twin)
	awaitTwinGone(r, unseen.home)
	awaitTwinGone(r, drained.home)
	n.Release("done")
	r.AwaitTwin(t, finishing, "finish", harness.Finished)
	n.DeleteWithin(orphan.home, 0)
	n.Start()
	pod = n.Await(unseen.home, "finish", harness.Finished)
	expect.Equal(t, "the pod deleted unseen", fmt.Sprint(pod.Status.Phase, " ", endingOf(pod)), "Failed ContainerStatusUnknown 137")
	expect.Equal(t, "its reason", pod.Status.Reason, "RemotePodDeleted")
	expect.Equal(t, "the pod evicted unseen", n.Await(drained.home, "finish", harness.Finished).Status.Phase, v1.PodFailed)
	expect.Equal(t, "an exit unseen", endingOf(n.Await(finishing, "finish", harness.Finished)), "Error 4")
	awaitTwinGone(r, orphan.home)

	n.Run(n.Pod("marker", harness.Idle)) // A second run of the others would be ahead of it.
	for _, v := range []victim{evicted, deleted, unseen, drained, orphan} {
		expect.Equal(t, "remote pods ever placed for "+v.home.Name, len(r.Twins(v.home)), 1)
		expect.Equal(t, "starts of "+v.home.Name, len(n.Notes(v.home.Name, 1)), 1)
	}
}
