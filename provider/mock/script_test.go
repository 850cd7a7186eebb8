package mock_test

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/mock"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

// scripted takes the annotations as name=value, without their prefix.
func scripted(policy v1.RestartPolicy, annotations ...string) *v1.Pod {
	pod := server()
	pod.Spec.RestartPolicy, pod.Annotations = policy, map[string]string{}
	for _, annotation := range annotations {
		name, value, _ := strings.Cut(annotation, "=")
		pod.Annotations["mock.virtual-kubelet.io/"+name] = value
	}
	return pod
}

func wantElapsed(t *testing.T, what string, since time.Time, want time.Duration) {
	t.Helper()
	if got := time.Since(since); got != want {
		t.Errorf("%s after %s on the fake clock, want %s", what, got, want)
	}
}

func TestScriptSurvivesARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent, began := providertest.NewAgent(t, mock.Open), time.Now()
		pod := agent.Start(scripted(v1.RestartPolicyNever, "start-delay=3s", "run-time= 20s\r", "exit-code=7"))
		pod.AwaitReady()
		wantElapsed(t, "ready", began, 3*time.Second)

		time.Sleep(5 * time.Second)
		agent.Reopen()
		got := pod.AwaitFinished()
		wantElapsed(t, "finished", began, 23*time.Second)
		if exit := got.Containers[0].State.Terminated; got.Phase != v1.PodFailed || exit.ExitCode != 7 || exit.Reason != "Error" {
			t.Errorf("got %+v, want a failure with exit code 7", got)
		}
	})
}

func TestScriptedCrashBacksOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		pod := providertest.NewAgent(t, mock.Open).Start(scripted(v1.RestartPolicyOnFailure, "exit-code=1"))
		for restarts, at := range []time.Duration{0, 10 * time.Second, 30 * time.Second} {
			got := pod.Await("restarted", func(s provider.Status) bool { return int(s.Containers[0].RestartCount) == restarts+1 }).Containers[0]
			wantElapsed(t, "restarted", began, at)
			if got.State.Waiting.Reason != "CrashLoopBackOff" || got.LastTerminationState.Terminated.ExitCode != 1 {
				t.Errorf("got %+v, want it backing off after exit code 1", got)
			}
		}
		if got := pod.Stop(0); got.Phase != v1.PodFailed || got.Containers[0].State.Terminated.ExitCode != 1 {
			t.Errorf("got %+v, want it failed with its last exit", got)
		}
	})
}

func TestPodStoppedBeforeItsStartFails(t *testing.T) {
	pod := providertest.NewAgent(t, mock.Open).Start(scripted(v1.RestartPolicyAlways, "start-delay=1h"))
	if got := pod.Stop(0); got.Phase != v1.PodFailed {
		t.Errorf("got %+v, want Failed", got)
	}
}

func TestUnreadableAnnotationIsRefusedByName(t *testing.T) {
	agent := providertest.NewAgent(t, mock.Open)
	for _, annotation := range []string{"run-time=5", "start-delay=-1s", "exit-code=256", "exit-code=", "runtime=5s"} {
		name, _, _ := strings.Cut(annotation, "=")
		err := agent.Provider.Check(scripted(v1.RestartPolicyNever, annotation))
		if refusal, ok := errors.AsType[*provider.Rejection](err); !ok || !strings.Contains(refusal.Message, "/"+name+"]") {
			t.Errorf("%s: got %v, want a rejection that names it", annotation, err)
		}
	}
}
