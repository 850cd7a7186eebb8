package podsync

import (
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestOnlyAStatusWithoutNewsIsHeldLong(t *testing.T) {
	ready := &v1.PodStatus{
		Phase:             v1.PodRunning,
		Conditions:        []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue}},
		ContainerStatuses: []v1.ContainerStatus{{Ready: true, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}},
	}
	unready := func(s *v1.PodStatus) { s.Conditions[0].Status = v1.ConditionFalse }
	exited := func(s *v1.PodStatus) {
		s.ContainerStatuses[0].State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}
	}
	for name, tc := range map[string]struct {
		deleted bool
		change  func(*v1.PodStatus)
		want    time.Duration
	}{
		"address":          {false, func(s *v1.PodStatus) { s.PodIP = "10.0.0.2" }, longestHold},
		"unready":          {false, unready, settleTime},
		"exited":           {false, exited, settleTime},
		"deleted":          {true, func(s *v1.PodStatus) { s.ObservedGeneration, s.Conditions[0].ObservedGeneration = 2, 2 }, longestHold},
		"deleted, unready": {true, unready, settleTime},
		"deleted, exited":  {true, exited, longestHold},
		"error": {false, func(s *v1.PodStatus) {
			s.ContainerStatuses[0].State = v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "ErrImagePull"}}
		}, settleTime},
	} {
		server, next := &v1.Pod{}, ready.DeepCopy()
		if tc.deleted {
			server.DeletionTimestamp = &metav1.Time{}
		}
		tc.change(next)
		if got := new(Syncer).holdFor(server, ready, next); got != tc.want {
			t.Errorf("%s: held for %s, want %s", name, got, tc.want)
		}
	}
}

func TestFirstStatusesOfABurstAreSpreadOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Syncer
		for range 2 {
			for i := range 100 {
				want := min(settleTime+time.Duration(i)*firstSpacing, longestHold)
				if got := s.holdFor(&v1.Pod{}, nil, &v1.PodStatus{}); got != want {
					t.Fatalf("pod %d: held for %s, want %s", i, got, want)
				}
			}
			time.Sleep(longestHold)
		}
	})
}
