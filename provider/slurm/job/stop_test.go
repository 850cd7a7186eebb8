//go:build linux

package job

import (
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

func TestWhenAPodStops(t *testing.T) {
	start := time.Unix(1e9, 0)
	at := func(seconds int) time.Time { return start.Add(time.Duration(seconds) * time.Second) }
	type signals map[int]syscall.Signal
	for name, test := range map[string]struct {
		manifest     spool.Manifest
		grace        int64
		signals      signals
		clock        agentClock
		cause        spool.Cause
		from, forced int
	}{
		"its grace period ahead of the limit": {manifest: spool.Manifest{TimeLimit: time.Hour}, grace: 60, cause: spool.CauseTimeLimit, from: 3535, forced: 3595},
		"late in a short limit":               {manifest: spool.Manifest{TimeLimit: time.Minute}, grace: 600, cause: spool.CauseTimeLimit, from: 45, forced: 55},
		"later after a suspension": {
			manifest: spool.Manifest{TimeLimit: time.Minute}, grace: 30, signals: signals{10: syscall.SIGTSTP, 110: syscall.SIGCONT},
			cause: spool.CauseTimeLimit, from: 145, forced: 155,
		},
		"at its deadline":                 {manifest: spool.Manifest{TimeLimit: time.Hour, Deadline: at(100)}, grace: 30, cause: spool.CauseDeadline, from: 100, forced: 130},
		"before Slurm's SIGKILL":          {grace: 30, signals: signals{6: syscall.SIGCONT, 7: syscall.SIGTERM}, cause: spool.CauseSignal, from: 7, forced: 32},
		"before it, whatever it asks for": {grace: 300, signals: signals{7: syscall.SIGTERM}, cause: spool.CauseSignal, from: 7, forced: 32},
		"as slowly as the site allows": {
			manifest: spool.Manifest{KillWait: new(2 * time.Minute)}, grace: 300, signals: signals{7: syscall.SIGTERM}, cause: spool.CauseSignal, from: 7, forced: 122,
		},
		"as fast as the site demands": {
			manifest: spool.Manifest{KillWait: new(8 * time.Second)}, grace: 30, signals: signals{7: syscall.SIGTERM}, cause: spool.CauseSignal, from: 7, forced: 13,
		},
		"with its grace period, if the agent's clock is behind": {
			manifest: spool.Manifest{StopBy: at(-60)}, signals: signals{0: syscall.SIGCONT}, clock: agentClock{agent: at(-90), own: at(0)}, cause: spool.CauseStop, forced: 30,
		},
		"at its deadline, if the agent's clock is ahead": {
			manifest: spool.Manifest{Deadline: at(190)}, clock: agentClock{agent: at(90), own: at(0)}, grace: 30, cause: spool.CauseDeadline, from: 100, forced: 130,
		},
		"by the sooner of two": {manifest: spool.Manifest{StopBy: at(100)}, grace: 10, signals: signals{0: syscall.SIGTERM}, cause: spool.CauseStop, forced: 10},
	} {
		test.manifest.Pod = &v1.Pod{Spec: v1.PodSpec{TerminationGracePeriodSeconds: &test.grace}}
		times := jobTimes{startedAt: start, clock: test.clock}
		var due stop
		var announced time.Time
		second := -1
		for due.cause == "" && second < 4000 {
			second++
			if received, ok := test.signals[second]; ok {
				times.note(received, at(second))
				announced = at(second)
			}
			var next time.Time
			if due, next = dueStop(stops(&test.manifest, times), at(second)); due.cause == "" {
				announced = next
			}
		}
		if due.cause != test.cause || second != test.from || !due.by.Equal(at(test.forced)) || !announced.Equal(at(second)) {
			t.Errorf("%s: %q from second %d to %v, announced for %v", name, due.cause, second, due.by.Sub(start), announced.Sub(start))
		}
	}
}

func TestASignalSparesOnlyAPodThatHadEndedBeforeIt(t *testing.T) {
	signalled := stop{cause: spool.CauseSignal, at: time.Now()}
	for ago, want := range map[time.Duration]bool{time.Minute: false, time.Millisecond: true} {
		exit := &v1.ContainerStateTerminated{FinishedAt: metav1.NewTime(signalled.at.Add(-ago))}
		if got := signalled.interrupts(provider.Status{Containers: []v1.ContainerStatus{{State: v1.ContainerState{Terminated: exit}}}}); got != want {
			t.Errorf("with an exit %s before, interrupts is %t", ago, got)
		}
	}
}
