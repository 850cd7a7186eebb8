package pods

import (
	"errors"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/vkubelet/vkubelet/kube/podsync"
)

func TestOrdinaryLifeTakesTwoWrites(t *testing.T) {
	withRig(t, func(r *rig) {
		r.setBackend(nil, true)
		uid := r.create("a")
		r.pass(300 * time.Millisecond)
		if pod, _ := r.controller.Pod("default", "a"); len(pod.Status.ContainerStatuses) != 1 {
			r.Errorf("Pod lacks the status that is held back: %+v", pod.Status)
		}
		r.setBackend(nil, false)
		r.controller.PodChanged(uid)
		r.pass(0)
		r.wantReady(r.pod("a"), v1.ConditionTrue)
		if s := r.pod("a").Status; s.StartTime == nil || s.HostIP != "10.0.0.1" || len(s.HostIPs) != 1 || s.PodIP != "10.1.0.1" ||
			len(s.PodIPs) != 1 || s.QOSClass != v1.PodQOSBestEffort || s.ObservedGeneration != 1 {
			r.Errorf("got %+v", s)
		}
		r.pass(time.Hour)
		r.stopAgent()
		r.startAgent()
		r.deleteIn("a", 30)
		r.pass(300 * time.Millisecond)
		r.exit(uid, 0)
		r.want("a", "gone", uid, "absent")
		r.wantWrites(2)
	})
}

func TestSettlingIsHeldForOneSecondInAll(t *testing.T) {
	withRig(t, func(r *rig) {
		r.setBackend(nil, true)
		r.create("a")
		r.pass(900 * time.Millisecond)
		r.update("a", func(pod *v1.Pod) { pod.Generation++ })
		r.wantWrites(0)
		r.pass(100 * time.Millisecond)
		r.wantWrites(1)
	})
}

func TestOthersWritesAreKeptOrRepaired(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a", func(pod *v1.Pod) { pod.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "lb"}} })
		r.wantReady(r.pod("a"), v1.ConditionFalse)
		r.update("a", func(pod *v1.Pod) {
			pod.Status.Conditions = append(pod.Status.Conditions,
				v1.PodCondition{Type: "lb", Status: v1.ConditionTrue}, v1.PodCondition{Type: v1.DisruptionTarget, Status: v1.ConditionTrue})
		})
		r.wantReady(r.pod("a"), v1.ConditionTrue)
		r.update("a", func(pod *v1.Pod) {
			podsync.Condition(&pod.Status, v1.PodReady).Status = v1.ConditionFalse
			pod.Status.PodIPs = []v1.PodIP{{IP: "10.9.9.9"}}
		})
		r.wantReady(r.pod("a"), v1.ConditionTrue)
		if s := r.pod("a").Status; conditionStatus(&s, v1.DisruptionTarget) != v1.ConditionTrue || len(s.PodIPs) != 1 ||
			podsync.Condition(&s, v1.PodReady).Reason != "" {
			r.Errorf("got %+v", s)
		}
		r.wantWrites(3)
	})
}

func TestStaleCacheCannotReviveAFailedPod(t *testing.T) {
	withRig(t, func(r *rig) {
		r.server.onWrite(func(*v1.Pod) error {
			r.server.intercept = nil
			pod := r.pod("a")
			pod.Status.Phase, pod.Status.Reason = v1.PodFailed, "Evicted"
			return r.server.put(pod)
		})
		uid := r.create("a")
		r.pass(2 * time.Second)
		r.want("a", "Failed Evicted", uid, "stopping in 28s")
		r.exit(uid, 0)
		r.want("a", "Failed Evicted", uid, "finished")
	})
}

func TestExitCodeOutlastsAnOutage(t *testing.T) {
	withRig(t, func(r *rig) {
		uid := r.create("a")
		r.server.onWrite(func(*v1.Pod) error { return errors.New("connection refused") })
		r.deleteIn("a", 30)
		r.exit(uid, 7)
		r.pass(time.Minute)
		r.want("a", "Running", uid, "finished")
		r.server.onWrite(nil)
		r.pass(5 * time.Second)
		r.want("a", "gone", uid, "absent")
		r.wantWrites(2)
	})
}

func TestNotFoundIsBelievedOnlyOnceTheWatchAgrees(t *testing.T) {
	withRig(t, func(r *rig) {
		r.server.onWrite(func(*v1.Pod) error { return apierrors.NewNotFound(v1.Resource("pods"), "a") })
		uid := r.create("a")
		r.server.onWrite(nil)
		r.pass(time.Second)
		r.want("a", "Running", uid, "running")

		r.server.starting.Store(true)
		r.deleteIn("a", 30)
		r.exit(uid, 0)
		r.pass(2 * time.Second)
		r.want("a", "Succeeded", uid, "absent")
		r.server.starting.Store(false)
		r.pass(2 * time.Second)
		r.want("a", "gone", uid, "absent")
	})
}

func TestRefusedStatusBlocksNothing(t *testing.T) {
	invalid := apierrors.NewInvalid(schema.GroupKind{Kind: "Pod"}, "a", nil)
	withRig(t, func(r *rig) {
		r.server.onWrite(func(pod *v1.Pod) error {
			if len(pod.Status.ContainerStatuses) > 0 {
				return invalid
			}
			return nil
		})
		uid := r.create("a")
		r.want("a", "Running", uid, "running")
		r.server.onWrite(func(*v1.Pod) error { return invalid })
		r.deleteIn("a", 30)
		r.exit(uid, 0)
		r.want("a", "gone", uid, "absent")
	})
}

func TestFieldThatTheServerDropsIsNotWrittenForEver(t *testing.T) {
	withRig(t, func(r *rig) {
		r.server.onWrite(func(pod *v1.Pod) error {
			pod.Status.ObservedGeneration = 0
			return nil
		})
		r.create("a")
		r.pass(time.Hour)
		r.wantWrites(1)
	})
}
