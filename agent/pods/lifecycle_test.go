package pods

import (
	"errors"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func ofDaemonSet(pod *v1.Pod) { of("DaemonSet")(pod) }

func withDeadline(seconds int64) func(*v1.Pod) {
	return func(pod *v1.Pod) { pod.Generation, pod.Spec.ActiveDeadlineSeconds = pod.Generation+1, &seconds }
}

func TestDeletionWaitsForTheStopAndNoLonger(t *testing.T) {
	withRig(t, func(r *rig) {
		uid := r.create("a")
		r.deleteIn("a", 60)
		r.pass(10 * time.Second)
		r.want("a", "Running", uid, "stopping in 50s")
		r.deleteIn("a", 5)
		r.want("a", "Running", uid, "stopping in 5s")
		r.want("b", "Failed OutOfpods", r.create("b"), "absent")
		r.exit(uid, 143)
		r.want("a", "gone", uid, "absent")
		writes := r.server.writes()
		if last := writes[len(writes)-1]; last.Phase != v1.PodFailed || last.ContainerStatuses[0].State.Terminated.ExitCode != 143 {
			r.Errorf("the last status was %+v", last)
		}
	})
}

func TestFinishedPodKeepsItsLogsButNotItsShare(t *testing.T) {
	withRig(t, func(r *rig) {
		uid := r.create("a")
		r.exit(uid, 0)
		r.want("b", "Running", r.create("b"), "running")
		r.stopAgent()
		r.startAgent()
		r.pass(time.Hour)
		r.want("a", "Succeeded", uid, "finished")
		r.wantWrites(3)
		r.forceDelete("a")
		r.want("a", "gone", uid, "absent")
	})
}

func TestSuccessorOfTheSameNameWaitsAndSharesNothing(t *testing.T) {
	withRig(t, func(r *rig) {
		old := r.create("a")
		successor := r.create("a")
		r.want("a", "Pending", old, "stopping in 30s")
		r.exit(old, 1)
		r.want("a", "Running", old, "absent")
		r.want("a", "Running", successor, "running")
	})
}

func TestRestartCatchesUp(t *testing.T) {
	withRig(t, func(r *rig) {
		uid := r.create("a")
		r.stopAgent()
		r.deleteIn("a", 30)
		r.exit(uid, 7)
		r.startAgent()
		r.want("a", "gone", uid, "absent")
		if exit := r.server.writes()[1].ContainerStatuses[0].State.Terminated; exit.ExitCode != 7 {
			r.Errorf("got exit %+v, want code 7", exit)
		}

		orphan := r.create("b")
		r.stopAgent()
		r.forceDelete("b")
		r.startAgent()
		r.want("b", "gone", orphan, "stopping in 1s")
		r.exit(orphan, 137)
		r.want("b", "gone", orphan, "absent")
	})
}

func TestRestartAdmitsAdoptedPodsThenTheOldest(t *testing.T) {
	withRig(t, func(r *rig) {
		r.stopAgent()
		older := r.create("z")
		r.pass(time.Second)
		newer := r.create("a")
		r.startAgent()
		r.want("z", "Running", older, "running")
		r.want("a", "Failed OutOfpods", newer, "absent")

		r.stopAgent()
		r.update("z", func(pod *v1.Pod) { pod.Spec.NodeSelector = map[string]string{"label": "removed"} })
		oldest := r.create("b", func(pod *v1.Pod) { pod.CreationTimestamp = metav1.Unix(1, 0) })
		r.startAgent()
		r.want("z", "Running", older, "running")
		r.want("b", "Failed OutOfpods", oldest, "absent")
	})
}

func TestNarrowingTheNamespaceKillsNoLivePod(t *testing.T) {
	withRig(t, func(r *rig) {
		uid := r.create("a")
		r.stopAgent()
		r.namespace = "other"
		r.startAgent()
		r.pass(time.Hour)
		r.want("a", "Running", uid, "running")
		r.forceDelete("a")
		r.pass(2 * time.Minute)
		if r.fate(uid) == "running" {
			r.Error("work with no pod was left running")
		}
	})
}

func TestSomePodsAreNeverRun(t *testing.T) {
	withRig(t, func(r *rig) {
		mirror := r.create("a", func(pod *v1.Pod) { pod.Annotations = map[string]string{v1.MirrorPodAnnotationKey: "x"} })
		r.want("a", "Pending", mirror, "absent")
		r.want("b", "Failed", r.create("b", func(pod *v1.Pod) { pod.Status.Phase = v1.PodFailed }), "absent")
		r.wantWrites(0)
	})
}

func TestProviderErrorsNeverFailAPod(t *testing.T) {
	withRig(t, func(r *rig) {
		r.setBackend(errors.New("backend away"), false)
		uid := r.create("a")
		r.pass(time.Hour)
		r.want("a", "Pending", uid, "absent")
		if waiting := r.pod("a").Status.ContainerStatuses[0].State.Waiting; waiting.Reason != "ProviderError" || waiting.Message != "backend away" {
			r.Errorf("got %+v", waiting)
		}
		r.setBackend(nil, false)
		r.pass(lastRetry)
		r.want("a", "Running", uid, "running")
		r.wantEvents("ProviderError")
		r.wantWrites(2)
	})
}

func TestRejectionBySync(t *testing.T) {
	withRig(t, func(r *rig) {
		r.setBackend(&provider.Rejection{Reason: "Unsupported", Message: "spec.x"}, false)
		r.want("a", "Failed Unsupported", r.create("a"), "absent")
		if got := r.pod("a").Status.Message; got != "Pod was rejected: spec.x" {
			r.Errorf("got message %q", got)
		}
		daemon := r.create("b", ofDaemonSet)
		r.create("c", ofDaemonSet)
		r.pass(time.Hour)
		r.want("b", "Pending Unsupported", daemon, "absent")
		r.wantEvents("Unsupported", "Unsupported", "Unsupported")
		r.setBackend(nil, false)
		r.update("b", func(pod *v1.Pod) { pod.Generation++ })
		r.want("b", "Running", daemon, "running")
	})
}

func TestRefusedDaemonSetPodStaysPending(t *testing.T) {
	withRig(t, func(r *rig) {
		resident, daemon, doomed := r.create("a"), r.create("b", ofDaemonSet), r.create("c", ofDaemonSet)
		r.pass(time.Hour)
		r.stopAgent()
		r.startAgent()
		r.want("b", "Pending OutOfpods", daemon, "absent")
		r.wantEvents("OutOfpods", "OutOfpods")
		r.wantWrites(3)
		r.deleteIn("c", 30)
		r.want("c", "gone", doomed, "absent")
		r.exit(resident, 0)
		r.want("b", "Running", daemon, "running")
	})
}

func TestActiveDeadline(t *testing.T) {
	withRig(t, func(r *rig) {
		uid := r.create("a", withDeadline(1000))
		r.update("a", withDeadline(10))
		r.pass(9 * time.Second)
		r.want("a", "Running", uid, "running")
		r.pass(time.Second)
		r.want("a", "Running", uid, "stopping in 30s")
		r.wantEvents("DeadlineExceeded")
		r.stopAgent()
		r.exit(uid, 0)
		r.startAgent()
		r.want("a", "Failed DeadlineExceeded", uid, "finished")

		inTime := r.create("b", withDeadline(10))
		r.stopAgent()
		r.exit(inTime, 0)
		r.pass(time.Hour)
		r.startAgent()
		r.want("b", "Succeeded", inTime, "finished")
	})
}

func TestActiveDeadlineFollowsTheClockAndGracePeriodsDoNot(t *testing.T) {
	withRig(t, func(r *rig) {
		uid := r.create("a", withDeadline(3600))
		r.stepClock(-time.Hour)
		r.pass(90 * time.Minute)
		r.want("a", "Running", uid, "running")
		r.stepClock(time.Hour)
		r.pass(clockCheckPeriod)
		r.want("a", "Running", uid, "stopping in 30s")
		r.stepClock(time.Hour)
		r.pass(10 * time.Second)
		r.update("a", withDeadline(3000))
		r.want("a", "Running", uid, "stopping in 20s")
	})
}
