package pods

import (
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

func under(pressure ...v1.NodeConditionType) func(*v1.Node) {
	return func(node *v1.Node) {
		node.Status.Conditions = nil
		for _, kind := range pressure {
			node.Status.Conditions = append(node.Status.Conditions, v1.NodeCondition{Type: kind, Status: v1.ConditionTrue})
		}
	}
}

func TestAdmissionUnderPressure(t *testing.T) {
	withFourCores(t, func(r *rig) {
		burstable := func(pod *v1.Pod) { pod.Status.QOSClass = v1.PodQOSBurstable }
		tolerant := func(pod *v1.Pod) { pod.Spec.Tolerations = []v1.Toleration{{Operator: v1.TolerationOpExists}} }
		critical := func(pod *v1.Pod) { pod.Spec.Priority = new(int32(2_000_000_000)) }

		r.changeNode(under(v1.NodeMemoryPressure))
		r.want("a", "Failed Evicted", r.create("a"), "absent")
		r.want("b", "Running", r.create("b", burstable), "running")
		r.want("c", "Running", r.create("c", tolerant), "running")

		r.changeNode(under(v1.NodeMemoryPressure, v1.NodeDiskPressure))
		r.want("d", "Failed Evicted", r.create("d", burstable, tolerant), "absent")
		if got := r.pod("d").Status.Message; got != "Pod was rejected: The node had condition: [MemoryPressure DiskPressure]. " {
			r.Errorf("the message is %q", got)
		}
		r.want("e", "Running", r.create("e", critical), "running")
		daemon := r.create("f", ofDaemonSet)
		r.want("f", "Pending Evicted", daemon, "absent")
		r.changeNode(under())
		r.want("f", "Running", daemon, "running")
	})
}

func TestNodeWithoutANetworkStillAdmits(t *testing.T) {
	withRig(t, func(r *rig) {
		r.changeNode(func(node *v1.Node) {
			node.Status.Conditions = []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionFalse}}
			node.Spec.Taints = []v1.Taint{{Key: v1.TaintNodeNotReady, Effect: v1.TaintEffectNoSchedule}}
		})
		r.want("a", "Running", r.create("a", func(pod *v1.Pod) { pod.Spec.HostNetwork = true }), "running")
	})
}

func TestLabelsAreReadAgainBeforeARefusal(t *testing.T) {
	withFourCores(t, func(r *rig) {
		inRack := func(rack string) func(*v1.Pod) {
			return func(pod *v1.Pod) { pod.Spec.NodeSelector = map[string]string{"rack": rack} }
		}
		labelled := r.node.Load().DeepCopy()
		labelled.Labels = map[string]string{"rack": "1"}
		r.serverNode.Store(labelled)
		r.want("a", "Running", r.create("a", inRack("1")), "running")
		r.want("b", "Failed NodeAffinity", r.create("b", inRack("2")), "absent")

		r.serverNode.Store(nil)
		uid := r.create("c", inRack("1"))
		r.want("c", "Pending", uid, "absent")
		r.serverNode.Store(labelled)
		r.pass(2 * time.Minute)
		r.want("c", "Running", uid, "running")
	})
}

func TestOnlyAnEvictionWritesTheDisruption(t *testing.T) {
	withFourCores(t, func(r *rig) {
		evicted, drained := r.create("a"), r.create("b")
		r.backend.mu.Lock()
		r.backend.runs[evicted].status = provider.Status{Phase: v1.PodFailed, Reason: provider.ReasonEvicted, Message: "low on memory", Disrupted: true}
		r.backend.mu.Unlock()
		r.controller.PodChanged(evicted)
		synctest.Wait()
		r.want("a", "Failed Evicted", evicted, "finished")
		r.wantMessage("a", v1.DisruptionTarget, "low on memory")

		r.update("b", func(pod *v1.Pod) {
			pod.Status.Conditions = append(pod.Status.Conditions, v1.PodCondition{Type: v1.DisruptionTarget, Status: v1.ConditionTrue, Reason: "EvictionByEvictionAPI"})
		})
		r.exit(drained, 0)
		for name, want := range map[string]string{"a": v1.PodReasonTerminationByKubelet, "b": "EvictionByEvictionAPI"} {
			if c := podsync.Condition(&r.pod(name).Status, v1.DisruptionTarget); c == nil || c.Status != v1.ConditionTrue || c.Reason != want {
				r.Errorf("pod %s has %+v, want the reason %s", name, c, want)
			}
		}
	})
}
