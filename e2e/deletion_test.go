package e2e

import (
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// traces lists the paths in the state directory that are named after the pod.
func traces(n *harness.Node, pod *v1.Pod) []string {
	var paths []string
	// Files come and go during the walk, so its errors mean nothing.
	_ = filepath.WalkDir(n.StateDir(), func(path string, _ fs.DirEntry, _ error) error {
		if strings.Contains(path, string(pod.UID)) {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
}

func awaitNoTraces(n *harness.Node, pod *v1.Pod) {
	n.T.Helper()
	expect.Eventually(n.T, "the files of pod "+pod.Name+" to go", func(context.Context) error {
		if paths := traces(n, pod); len(paths) > 0 {
			return fmt.Errorf("left: %q", paths)
		}
		return nil
	})
}

func TestPitfallDeletedPodStopsThenReportsThenGoesByUID(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("polite", `trap 'note term yes; await done; exit 7' TERM; note pid $$; idle`))
	pid := n.PID("pid")
	expect.Equal(t, "has files", len(traces(n, pod)) > 0, true)
	n.Delete(pod)
	n.Notes("term", 1)
	expect.Contains(t, "the event", n.AwaitEvent(pod, "Killing").Message, "Stopping container main")
	expect.Equal(t, "phase while it still runs", n.Get(pod).Status.Phase, v1.PodRunning)

	// The grace period is an hour: the pod goes because it has stopped.
	n.Release("done")
	last := n.AwaitGone(pod)
	expect.Equal(t, "alive", agent.Alive(pid), false)
	expect.Equal(t, "last phase", last.Status.Phase, v1.PodFailed)
	expect.Equal(t, "ending", endingOf(last), "Error 7")
	awaitNoTraces(n, pod)
	expect.Eventually(t, "the agent's delete in the audit log", func(context.Context) error {
		deletes := n.Requests("pods")
		if len(deletes) == 0 || deletes[0].RequestObject.Preconditions.UID != string(pod.UID) {
			return fmt.Errorf("no UID precondition in %+v", deletes)
		}
		return nil
	})
}

func TestPodThatIgnoresTermIsKilledWhenAShorterGraceEnds(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("stubborn", `trap 'note term yes' TERM; note pid $$; idle`))
	pid := n.PID("pid")
	n.Delete(pod)
	n.Notes("term", 1)
	n.DeleteWithin(pod, 2)
	expect.Equal(t, "ending", endingOf(n.AwaitGone(pod)), "Error 137")
	expect.Equal(t, "alive", agent.Alive(pid), false)
}

func TestTerminationRunsPreStopThenContainersThenSidecarsInReverse(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	script := func(name string) string {
		return fmt.Sprintf(`trap 'sleep 0.3; note order %s; exit 0' TERM; note up yes; idle`, name)
	}
	pod := n.Pod("ordered", script("main"))
	harness.MainOf(pod).Lifecycle = &v1.Lifecycle{PreStop: harness.Hook("sleep 1; note order preStop")}
	pod.Spec.InitContainers = []v1.Container{n.Sidecar("first", script("first")), n.Sidecar("second", script("second"))}
	pod = n.Run(pod)
	n.Notes("up", 3)
	n.Delete(pod)
	expect.Equal(t, "last phase", n.AwaitGone(pod).Status.Phase, v1.PodSucceeded)
	expect.Equal(t, "order", n.Notes("order", 1), []string{"preStop", "main", "second", "first"})
}

func TestHTTPHooksAreCalled(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	calls := &harness.Transcript{}
	port := intstr.FromInt32(serveHTTP(t, func(_ http.ResponseWriter, r *http.Request) { fmt.Fprintln(calls, r.URL.Path) }))
	pod := n.Pod("hooked", harness.Idle)
	harness.MainOf(pod).Lifecycle = &v1.Lifecycle{
		PostStart: &v1.LifecycleHandler{HTTPGet: &v1.HTTPGetAction{Path: "/started", Port: port}},
		PreStop:   &v1.LifecycleHandler{HTTPGet: &v1.HTTPGetAction{Path: "/stopping", Port: port}},
	}
	pod = n.Run(pod)
	n.Delete(pod)
	n.AwaitGone(pod)
	expect.Equal(t, "calls", calls.String(), "/started\n/stopping\n")
}

func TestPitfallPodIsCleanedFromEveryPhase(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pending := n.Pod("pending", harness.Idle)
	harness.Mount(pending, "missing", harness.ConfigMapVolume("missing"))
	initialising := n.Pod("initialising", harness.Idle)
	initialising.Spec.InitContainers = []v1.Container{n.Container("init", "note init $$; "+harness.Idle)}
	starting := n.Pod("starting", harness.Idle)
	harness.MainOf(starting).Lifecycle = &v1.Lifecycle{PostStart: harness.Hook("note hook $$; " + harness.Idle)}
	crashing := n.Pod("crashing", "exit 1")
	crashing.Spec.RestartPolicy = v1.RestartPolicyAlways

	pods := []*v1.Pod{
		n.Await(n.Create(pending), "wait", harness.Waiting("ContainerCreating")),
		n.Await(n.Create(initialising), "initialise", harness.Running("init")),
		n.Create(starting),
		n.Await(n.Create(crashing), "back off", harness.Waiting("CrashLoopBackOff")),
		n.Await(n.Create(n.Pod("finished", "true")), "finish", harness.Finished),
	}
	pids := []int32{n.PID("init"), n.PID("hook")}
	for _, pod := range pods {
		n.Delete(pod)
	}
	for _, pod := range pods {
		expect.Equal(t, pod.Name+" ended before it went", harness.Finished(n.AwaitGone(pod)), true)
		awaitNoTraces(n, pod)
	}
	expect.Equal(t, "a process is alive", slices.ContainsFunc(pids, agent.Alive), false)
}

func TestPitfallPodRecreatedUnderTheSameNameSharesNothing(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	old := n.Run(n.Pod("same", `trap '' TERM; echo old; note old $$; await old-done; exit 9`))
	oldPID := n.PID("old")
	// The agent sees the two changes together, with the old process still running.
	n.Proxy.Cut()
	n.DeleteWithin(old, 0)
	pod := n.Create(n.Pod("same", "echo new; note new $$; "+harness.Idle))
	n.Proxy.Restore()
	n.Notes("new", 1)
	n.Release("old-done")
	n.AwaitDeath(oldPID)
	awaitNoTraces(n, old)

	n.Await(pod, "be Ready", harness.Ready)
	expect.Equal(t, "logs", n.AwaitLogs(pod, "new"), "new\n")
	now := n.Get(pod)
	expect.Equal(t, "being deleted", now.DeletionTimestamp != nil, false)
	expect.Equal(t, "last state", harness.StatusOf(now, "main").LastTerminationState, v1.ContainerState{})
	expect.Equal(t, "shares a container ID", harness.StatusOf(now, "main").ContainerID == harness.StatusOf(old, "main").ContainerID, false)
	expect.Equal(t, "the new process is alive", agent.Alive(n.PID("new")), true)
}
