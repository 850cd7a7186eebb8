package e2e

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// count is a script that prints the lines of numbered(from, to).
func count(from, to int) string {
	return fmt.Sprintf(`i=%d; while [ $i -le %d ]; do echo "line $i"; i=$((i + 1)); done`, from, to)
}

func numbered(from, to int) string {
	var text strings.Builder
	for i := from; i <= to; i++ {
		fmt.Fprintln(&text, "line", i)
	}
	return text.String()
}

func TestPitfallAgentRestartAdoptsRunningWorkWithoutFlapping(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*harness.Node){"SIGTERM": (*harness.Node).Stop, "SIGKILL": (*harness.Node).Kill} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := harness.StartNode(t)
			pod := n.Pod("adopted", `[ -e "$SCRATCH/crashed" ] || { note crashed yes; exit 1; }; note pid $$; `+harness.Idle)
			pod.Spec.RestartPolicy = v1.RestartPolicyAlways
			pod.Spec.InitContainers = []v1.Container{n.Container("init", "note init yes")}
			harness.MainOf(pod).StartupProbe = probe(fileExists(n.Scratch("pid")), 1000)
			harness.MainOf(pod).ReadinessProbe = probe(v1.ProbeHandler{Exec: harness.Hook("note probed yes").Exec}, 3)
			harness.MainOf(pod).ReadinessProbe.SuccessThreshold = 2
			before := n.Run(pod)
			pid, seen := n.PID("pid"), len(n.PodHistory.Of(before.UID))

			end(n)
			expect.Equal(t, "alive without an agent", agent.Alive(pid), true)
			n.Start()
			n.Notes("probed", len(n.Notes("probed", 1))+3)

			for _, version := range append(n.PodHistory.Of(before.UID)[seen:], n.Get(before)) {
				expect.Equal(t, "status", version.Status, before.Status)
			}
			expect.Equal(t, "restarts", harness.StatusOf(before, "main").RestartCount, 1)
			expect.Equal(t, "runs of the container", len(n.Notes("pid", 1)), 1)
			expect.Equal(t, "runs of the init container", len(n.Notes("init", 1)), 1)
			n.Delete(before)
			n.AwaitGone(before)
			expect.Equal(t, "alive after deletion", agent.Alive(pid), false)
		})
	}
}

func TestPitfallPodFinishesWhileTheAgentIsDown(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	// More output than a pipe holds, so that somebody must be reading it.
	pod := n.Run(n.Pod("unwatched", "note pid $$; echo line 0; await go; "+count(1, 20000)+"; exit 42"))
	pid := n.PID("pid")
	n.Kill()
	n.Release("go")
	n.AwaitDeath(pid)

	n.Start()
	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "ending", endingOf(pod), "Error 42")
	expect.Equal(t, "logs", n.Logs(pod), numbered(0, 20000))
	expect.Equal(t, "runs", len(n.Notes("pid", 1)), 1)
}

func TestPitfallPodIsDeletedWhileTheAgentIsDown(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	graceful := n.Run(n.Pod("graceful", `trap 'exit 6' TERM; note graceful $$; idle`))
	forced := n.Run(n.Pod("forced", "note forced $$; "+harness.Idle))
	gracefulPID, forcedPID := n.PID("graceful"), n.PID("forced")
	n.Kill()
	n.Delete(graceful)
	n.DeleteWithin(forced, 0)
	neverStarted := n.Create(n.Pod("never-started", "note ran yes"))
	n.Delete(neverStarted)

	n.Start()
	expect.Equal(t, "ending", endingOf(n.AwaitGone(graceful)), "Error 6")
	expect.Equal(t, "alive", agent.Alive(gracefulPID), false)
	n.AwaitDeath(forcedPID)
	n.AwaitGone(neverStarted)
	expect.Equal(t, "a pod deleted before its start ran", exists(n.Scratch("ran")), false)
	awaitNoTraces(n, graceful)
	awaitNoTraces(n, forced)
}

func TestPodsOutliveTheKeeperAndNeverRunTwice(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("orphan", "note pid $$; echo before; await talk; echo after; await done; exit 3"))
	n.AwaitLogs(pod, "before")
	keeper, err := n.Keeper()
	expect.NoError(t, err)
	expect.NoError(t, keeper.Kill())
	n.AwaitDeath(keeper.Pid)

	n.Release("talk")
	expect.Equal(t, "logs", n.AwaitLogs(pod, "after"), "before\nafter\n")
	n.Output(n.Pod("later", "true"))
	n.Release("done")
	// Whether the exit code of an adopted process can be had depends on the kernel.
	if got := endingOf(n.Await(pod, "finish", harness.Finished)); got != "Error 3" && got != "ContainerStatusUnknown 137" {
		t.Errorf("an invented ending: %s", got)
	}
	expect.Equal(t, "runs", len(n.Notes("pid", 1)), 1)
}
