package providertest

import (
	"errors"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// wantGone stops and removes the pod.
func (s suite) wantGone(pod *Pod) {
	s.Helper()
	pod.Stop(time.Second)
	pod.AwaitFinished()
	pod.Remove()
	if slices.Contains(s.agent.List(), pod.Spec.UID) {
		s.Error("List must not have a removed pod")
	}
}

// trapping starts a pod, and waits until it has set its handling of SIGTERM
// where its log can tell. It reports whether it could.
func (s suite) trapping(action string) (*Pod, bool) {
	s.Helper()
	pod := s.ready(s.pod(v1.RestartPolicyAlways, "trap '"+action+"' TERM; echo trapped; sleep 600 & wait"))
	_, logs := s.agent.Provider.(provider.LogReader)
	if logs && s.Runs {
		pod.AwaitLog("main", "trapped")
	}
	return pod, logs && s.Runs
}

func stopEndsRunningPod(s suite) {
	pod, trapped := s.trapping("exit 0")
	// Await gives up long before this, so the pod must end as soon as it can.
	pod.Stop(10 * waitTimeout)
	status := pod.AwaitFinished()
	if len(status.Containers) != 1 || status.Containers[0].State.Terminated == nil || status.Containers[0].Ready {
		s.Errorf("a stopped container must be terminated and not ready, got %s", describe(status))
	}
	if trapped && !s.Cancels {
		s.wantExit("Stop must begin with SIGTERM, and report the exit", status, v1.PodSucceeded, 0)
	}
	if again := pod.Sync(); again.Phase != status.Phase {
		s.Errorf("a repeated Stop must keep the phase %s, got %s", status.Phase, again.Phase)
	}
}

func stopEndsPendingPod(s suite) {
	s.wantGone(s.agent.Start(s.server()))

	waiting := s.agent.Add(s.server())
	waiting.Inputs.SetEnvError(errors.New(`configmap "absent" not found`))
	if status := waiting.Sync(); status.Finished() {
		s.Errorf("a pod whose inputs are unavailable must wait, got %s", describe(status))
	}
	s.wantGone(waiting)
}

func stopEndsInitialisingPod(s suite) {
	spec := s.server()
	spec.Spec.InitContainers = []v1.Container{Shell("init", s.Image, serveScript)}
	s.skipIfRefused(spec)
	pod := s.agent.Start(spec)
	status := pod.Await("initialising", func(status provider.Status) bool {
		return len(status.InitContainers) == 1 && status.InitContainers[0].State.Running != nil
	})
	if status.Phase != v1.PodPending {
		s.Errorf("an initialising pod must be Pending, got %s", status.Phase)
	}
	s.wantGone(pod)
	if slices.ContainsFunc(pod.Status.Containers, func(c v1.ContainerStatus) bool { return c.ContainerID != "" }) {
		s.Errorf("no container may start after Stop, got %s", describe(pod.Status))
	}
}

func stopEndsCrashLoopingPod(s suite) {
	pod := s.agent.Start(s.pod(v1.RestartPolicyAlways, "exit 1"))
	if s.NeverRestarts {
		s.wantExit("a crash that no restart follows must fail the pod", pod.AwaitFinished(), v1.PodFailed, 1)
		s.wantGone(pod)
		return
	}
	pod.Await("crashed", func(status provider.Status) bool {
		return len(status.Containers) == 1 && status.Containers[0].LastTerminationState.Terminated != nil
	})
	s.wantGone(pod)
}

func stopKeepsFinishedPod(s suite) {
	pod := s.agent.Start(s.pod(v1.RestartPolicyNever, "exit 0"))
	pod.AwaitFinished()
	s.wantExit("Stop must report a finished pod as it ended", pod.Stop(time.Minute), v1.PodSucceeded, 0)
}

func stopFinishesUnknownPod(s suite) {
	pod := s.agent.Add(s.server())
	if status := pod.Stop(time.Minute); !status.Finished() {
		s.Errorf("a pod that the provider does not know must be Finished at once, got %s", describe(status))
	}
	s.wantGone(pod)
}

func stopNeedsOnlyTheUID(s suite) {
	pod := s.ready(s.server())
	s.agent.Reopen()
	pod.Spec = &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: pod.Spec.UID}}
	s.wantGone(pod)
}

func earlierDeadlineWins(s suite) {
	pod, trapped := s.trapping("")
	if status := pod.Stop(10 * waitTimeout); trapped && status.Finished() {
		s.Fatalf("Stop must wait for a container until the deadline, got %s", describe(status))
	}
	pod.Stop(time.Second)
	pod.Stop(10 * waitTimeout)
	status := pod.Await("killed at the earliest of three deadlines", provider.Status.Finished)
	if trapped && !s.Cancels {
		s.wantExit("a container that outstays the deadline must be killed", status, v1.PodFailed, 137)
	}
}

func removeIsIdempotent(s suite) {
	pod := s.ready(s.server())
	s.wantGone(pod)
	pod.Remove()
	s.agent.Add(s.server()).Remove()
	s.agent.Reopen()
	if listed := s.agent.List(); len(listed) > 0 {
		s.Errorf("a removed pod must not come back on reopening, got %v", listed)
	}
}
