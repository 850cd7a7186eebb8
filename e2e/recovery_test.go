package e2e

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/agent"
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
	for name, end := range map[string]func(*node){"SIGTERM": (*node).stop, "SIGKILL": (*node).kill} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNode(t)
			pod := n.pod("adopted", `[ -e "$SCRATCH/crashed" ] || { note crashed yes; exit 1; }; note pid $$; `+idle)
			pod.Spec.RestartPolicy = v1.RestartPolicyAlways
			pod.Spec.InitContainers = []v1.Container{n.container("init", "note init yes")}
			mainOf(pod).StartupProbe = probe(fileExists(n.scratch("pid")), 1000)
			mainOf(pod).ReadinessProbe = probe(v1.ProbeHandler{Exec: hook("note probed yes").Exec}, 3)
			mainOf(pod).ReadinessProbe.SuccessThreshold = 2
			before := n.run(pod)
			pid, seen := n.pid("pid"), len(n.podHistory.of(before.UID))

			end(n)
			equal(t, "alive without an agent", agent.Alive(pid), true)
			n.start()
			n.notes("probed", len(n.notes("probed", 1))+3)

			for _, version := range append(n.podHistory.of(before.UID)[seen:], n.get(before)) {
				equal(t, "status", version.Status, before.Status)
			}
			equal(t, "restarts", statusOf(before, "main").RestartCount, 1)
			equal(t, "runs of the container", len(n.notes("pid", 1)), 1)
			equal(t, "runs of the init container", len(n.notes("init", 1)), 1)
			n.delete(before)
			n.awaitGone(before)
			equal(t, "alive after deletion", agent.Alive(pid), false)
		})
	}
}

func TestPitfallPodFinishesWhileTheAgentIsDown(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	// More output than a pipe holds, so that somebody must be reading it.
	pod := n.run(n.pod("unwatched", "note pid $$; echo line 0; await go; "+count(1, 20000)+"; exit 42"))
	pid := n.pid("pid")
	n.kill()
	n.release("go")
	n.awaitDeath(pid)

	n.start()
	pod = n.await(pod, "finish", finished)
	equal(t, "ending", ending(statusOf(pod, "main").State), "Error 42")
	equal(t, "logs", n.logs(pod), numbered(0, 20000))
	equal(t, "runs", len(n.notes("pid", 1)), 1)
}

func TestPitfallPodIsDeletedWhileTheAgentIsDown(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	graceful := n.run(n.pod("graceful", `trap 'exit 6' TERM; note graceful $$; idle`))
	forced := n.run(n.pod("forced", "note forced $$; "+idle))
	gracefulPID, forcedPID := n.pid("graceful"), n.pid("forced")
	n.kill()
	n.delete(graceful)
	n.deleteWithin(forced, 0)
	neverStarted := n.create(n.pod("never-started", "note ran yes"))
	n.delete(neverStarted)

	n.start()
	equal(t, "ending", ending(statusOf(n.awaitGone(graceful), "main").State), "Error 6")
	equal(t, "alive", agent.Alive(gracefulPID), false)
	n.awaitDeath(forcedPID)
	n.awaitGone(neverStarted)
	equal(t, "a pod deleted before its start ran", exists(n.scratch("ran")), false)
	n.awaitNoTraces(graceful)
	n.awaitNoTraces(forced)
}

func TestPodsOutliveTheKeeperAndNeverRunTwice(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.run(n.pod("orphan", "note pid $$; echo before; await talk; echo after; await done; exit 3"))
	n.awaitLogs(pod, "before")
	keeper, err := n.Keeper()
	check(t, err)
	check(t, keeper.Kill())
	n.awaitDeath(keeper.Pid)

	n.release("talk")
	equal(t, "logs", n.awaitLogs(pod, "after"), "before\nafter\n")
	n.output(n.pod("later", "true"))
	n.release("done")
	// Whether the exit code of an adopted process can be had depends on the kernel.
	if got := ending(statusOf(n.await(pod, "finish", finished), "main").State); got != "Error 3" && got != "ContainerStatusUnknown 137" {
		t.Errorf("an invented ending: %s", got)
	}
	equal(t, "runs", len(n.notes("pid", 1)), 1)
}
