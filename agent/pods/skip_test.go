package pods

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/vkubelet/vkubelet/kube/podsync"
)

func withSkippingRig(t *testing.T, test func(*rig)) {
	withRig(t, func(r *rig) {
		r.skips = true
		r.restartAgent()
		test(r)
	})
}

// likeKubeProxy has all that could give a pod an address, or keep it from being Ready.
func likeKubeProxy(pod *v1.Pod) {
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "DaemonSet", Name: "proxy", Controller: new(true)}}
	pod.Spec.Tolerations = []v1.Toleration{{Operator: v1.TolerationOpExists}}
	pod.Spec.HostNetwork = true
	pod.Spec.InitContainers = []v1.Container{{Name: "init", Image: "image"}}
	pod.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "example.com/gate"}}
}

func (r *rig) wantSkipped(name string) {
	r.Helper()
	pod := r.pod(name)
	r.want(name, "Pending Skipped", pod.UID, "absent")
	r.wantReady(pod, v1.ConditionTrue)
	status := &pod.Status
	if podsync.Condition(status, v1.PodReady).Reason != "Skipped" || status.PodIP != "" || len(status.PodIPs) > 0 {
		r.Errorf("pod %s has the status %+v", name, status)
	}
	for _, container := range []v1.ContainerStatus{status.InitContainerStatuses[0], status.ContainerStatuses[0]} {
		if container.Ready || container.State.Waiting.Reason != "Skipped" {
			r.Errorf("pod %s has the container %+v", name, container)
		}
	}
}

func TestASkippedPodStaysSoAcrossRestartsAndOutages(t *testing.T) {
	withSkippingRig(t, func(r *rig) {
		uid := r.create("a", likeKubeProxy, withRuntimeClass)
		r.wantSkipped("a")
		r.want("b", "Running", r.create("b"), "running")
		r.pass(time.Hour)
		r.restartAgent()
		r.wantWrites(2)

		markNotReady := func(pod *v1.Pod) { podsync.Condition(&pod.Status, v1.PodReady).Status = v1.ConditionFalse }
		r.update("a", markNotReady)
		r.wantSkipped("a")
		r.stopAgent()
		r.update("a", markNotReady)
		r.startAgent()
		r.wantSkipped("a")

		r.deleteIn("a", 30)
		r.want("a", "gone", uid, "absent")
		r.wantEvents("Skipped")
	})
}

func TestAPodThatAnEarlierAgentLeftRefusedIsSkipped(t *testing.T) {
	withRig(t, func(r *rig) {
		r.want("a", waiting, r.create("a", likeKubeProxy, withRuntimeClass), "absent")
		r.skips = true
		r.restartAgent()
		r.wantSkipped("a")
	})
}

func TestAPodSkippedForLackOfRoomRunsOnceThereIsSome(t *testing.T) {
	for _, awaitsRoom := range []bool{false, true} {
		withSkippingRig(t, func(r *rig) {
			r.awaitsRoom = awaitsRoom
			resident, daemon := r.create("a"), r.create("b", likeKubeProxy)
			r.restartAgent()
			r.wantSkipped("b")

			r.setBackend(nil, true)
			r.backend.mu.Lock()
			delete(r.backend.runs, resident)
			r.backend.mu.Unlock()
			r.forceDelete("a")
			r.pass(time.Minute)
			r.want("b", "Pending", daemon, "absent")
			status := r.pod("b").Status
			if status.ContainerStatuses[0].State.Waiting.Reason != "PodInitializing" ||
				conditionStatus(&status, v1.PodInitialized) != v1.ConditionFalse || conditionStatus(&status, v1.PodReady) != v1.ConditionFalse {
				r.Errorf("the admitted pod has the status %+v", status)
			}
			r.wantEvents("Skipped")
		})
	}
}

func TestAPodThatTheBackendRefusedIsSkippedAndNotTriedAgain(t *testing.T) {
	withSkippingRig(t, func(r *rig) {
		r.setBackend(nil, true)
		uid := r.create("a", likeKubeProxy)
		r.pass(time.Minute)
		r.setBackend(unsupported(), false)
		r.controller.PodChanged(uid)
		r.pass(time.Second)
		r.wantSkipped("a")

		r.setBackend(nil, false)
		r.restartAgent()
		r.wantSkipped("a")
		r.wantWrites(2)
		r.want("b", "Running", r.create("b"), "running")
		r.deleteIn("a", 30)
		r.want("a", "gone", uid, "absent")
		r.wantEvents("Skipped")
	})
}

func TestAPodCeasesToBeSkipped(t *testing.T) {
	withSkippingRig(t, func(r *rig) {
		named, orphaned := r.create("a", likeKubeProxy, withRuntimeClass), r.create("b", likeKubeProxy, withRuntimeClass)
		r.update("a", func(pod *v1.Pod) {
			pod.Generation++
			pod.Spec.Tolerations = append(pod.Spec.Tolerations, v1.Toleration{Key: "example.com/virtual"})
		})
		r.update("b", func(pod *v1.Pod) { pod.OwnerReferences = nil })
		r.want("a", waiting, named, "absent")
		r.want("b", failed, orphaned, "absent")
		for _, pod := range []*v1.Pod{r.pod("a"), r.pod("b")} {
			r.wantReady(pod, v1.ConditionFalse)
			if slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Reason == "Skipped" }) || len(pod.Status.ContainerStatuses) > 0 {
				r.Errorf("pod %s has the status %+v", pod.Name, pod.Status)
			}
		}
	})
}

func TestNoPodIsSkippedWhileItsDaemonSetCannotBeRead(t *testing.T) {
	withSkippingRig(t, func(r *rig) {
		var back atomic.Bool
		r.stopAgent()
		r.server.PrependReactor("get", "daemonsets", func(clienttesting.Action) (bool, runtime.Object, error) {
			if !back.Load() {
				return true, nil, errors.New("connection refused")
			}
			return true, &appsv1.DaemonSet{Spec: appsv1.DaemonSetSpec{Template: v1.PodTemplateSpec{Spec: v1.PodSpec{NodeName: "node"}}}}, nil
		})
		r.startAgent()
		uid := r.create("a", likeKubeProxy, withRuntimeClass)
		r.wantWrites(0)
		back.Store(true)
		r.pass(daemonSetRetry)
		r.want("a", waiting, uid, "absent")
		r.wantEvents("UnsupportedField")
	})
}
