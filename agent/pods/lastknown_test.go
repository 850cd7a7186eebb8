package pods

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// lastKnown is the server's pod as the agent keeps it.
func (r *rig) lastKnown(name string) *v1.Pod {
	pod := r.pod(name)
	pod.Status = v1.PodStatus{StartTime: pod.Status.StartTime, HostIP: pod.Status.HostIP, QOSClass: pod.Status.QOSClass}
	return pod
}

func TestWhatEndedOfflineIsReportedLater(t *testing.T) {
	withHost(t, false, func(r *rig) {
		r.create("job")
		r.create("limited", func(pod *v1.Pod) { pod.Spec.ActiveDeadlineSeconds = new(int64(60)) })
		held := r.create("held")
		job, limited := r.lastKnown("job"), r.lastKnown("limited")

		r.restartAs(true)
		r.update("limited", func(pod *v1.Pod) { pod.Status = v1.PodStatus{Phase: v1.PodPending} }) // no status had been written
		r.controller.Resume([]*v1.Pod{job, limited})
		r.pass(time.Minute)
		r.wantShown(job, "Running")
		r.exit(job.UID, 3)
		r.wantFate(limited, "stopping in 27s")
		r.end(limited.UID)
		r.pass(time.Hour)
		r.wantShown(job, "Failed")
		r.wantShown(limited, "Failed DeadlineExceeded")
		r.want("job", "Running", job.UID, "finished")
		r.want("held", "Running", held, "running")

		r.restartAs(false)
		r.want("limited", "Failed DeadlineExceeded", limited.UID, "finished")
		r.want("job", "Failed", job.UID, "finished")
		if exit := r.pod("job").Status.ContainerStatuses[0].State.Terminated; exit.ExitCode != 3 {
			r.Errorf("the job ended as %v", exit)
		}
	})
}

func TestOfflineAStaticPodStopsNoPodAndTakesNoPodsPort(t *testing.T) {
	withHost(t, false, func(r *rig) {
		held := r.create("held", onHostPort)
		r.create("a")
		r.create("b")
		first, second, rival := staticPod("first", 1), staticPod("second", 1), staticPod("rival", 1, onHostPort)
		r.restartAs(true)
		r.setFiles(rival)
		r.wantShown(rival, "Pending NodePorts")

		resumed := []*v1.Pod{r.lastKnown("a"), r.lastKnown("b")}
		r.controller.Resume(resumed)
		r.setFiles(rival, first, second)
		for _, pod := range append(resumed, first, second) {
			r.wantFate(pod, "running")
		}
		r.end(held)
		r.pass(2 * time.Minute)
		r.wantShown(rival, "Running")
	})
}

func TestAPodThatLeftUnseenHoldsItsPortUntilItHasStopped(t *testing.T) {
	for afterOutage, fate := range map[bool]string{true: "stopping in 30s", false: "stopping in 1s"} {
		withHost(t, false, func(r *rig) {
			old := r.create("a", onHostPort)
			r.stopAgent()
			replacement := r.create("a", onHostPort)
			r.afterOutage = afterOutage
			r.startAgent()
			r.want("a", "Pending", old, fate)
			r.want("a", "Pending", replacement, "absent")
			r.end(old)
			r.want("a", "Running", old, "absent")
			r.want("a", "Running", replacement, "running")
		})
	}
}

func TestShowSaysWhyAPodIsHeld(t *testing.T) {
	waiting := v1.ContainerStatus{Name: "main", RestartCount: 2, State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "Other"}}}
	known := provider.KnownPod{Pod: newPod("a"), Status: provider.Status{Phase: v1.PodRunning, Containers: list(waiting)}}
	status := Show(known, nil, "it needs a Secret").Status
	want := v1.ContainerStateWaiting{Reason: reasonHeld, Message: "it needs a Secret"}
	if main := status.ContainerStatuses[0]; *main.State.Waiting != want || main.RestartCount != 2 || status.Reason != reasonHeld {
		t.Errorf("a held pod has the status %v", status)
	}
	if waiting.State.Waiting.Reason != "Other" || known.Pod.Status.Reason != "" {
		t.Error("the provider's record was modified")
	}

	known.Status.Containers, known.Terminating = list(readyStatus()), true
	if pod := Show(known, nil, "it needs a Secret"); pod.DeletionTimestamp == nil || pod.Status.Reason != "" {
		t.Errorf("a terminating pod is shown as %v", pod)
	}
}
