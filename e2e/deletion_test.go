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
)

// traces lists the paths in the state directory that are named after the pod.
func (n *node) traces(pod *v1.Pod) []string {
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

func (n *node) awaitNoTraces(pod *v1.Pod) {
	n.t.Helper()
	eventually(n.t, "the files of pod "+pod.Name+" to go", func(context.Context) error {
		if paths := n.traces(pod); len(paths) > 0 {
			return fmt.Errorf("left: %q", paths)
		}
		return nil
	})
}

func TestPitfallDeletedPodStopsThenReportsThenGoesByUID(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.run(n.pod("polite", `trap 'note term yes; await done; exit 7' TERM; note pid $$; idle`))
	pid := n.pid("pid")
	equal(t, "has files", len(n.traces(pod)) > 0, true)
	n.delete(pod)
	n.notes("term", 1)
	contains(t, "the event", n.awaitEvent(pod, "Killing").Message, "Stopping container main")
	equal(t, "phase while it still runs", n.get(pod).Status.Phase, v1.PodRunning)

	// The grace period is an hour: the pod goes because it has stopped.
	n.release("done")
	last := n.awaitGone(pod)
	equal(t, "alive", agent.Alive(pid), false)
	equal(t, "last phase", last.Status.Phase, v1.PodFailed)
	equal(t, "ending", ending(statusOf(last, "main").State), "Error 7")
	n.awaitNoTraces(pod)
	eventually(t, "the agent's delete in the audit log", func(context.Context) error {
		deletes := n.requests("pods")
		if len(deletes) == 0 || deletes[0].RequestObject.Preconditions.UID != string(pod.UID) {
			return fmt.Errorf("no UID precondition in %+v", deletes)
		}
		return nil
	})
}

func TestPodThatIgnoresTermIsKilledWhenAShorterGraceEnds(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.run(n.pod("stubborn", `trap 'note term yes' TERM; note pid $$; idle`))
	pid := n.pid("pid")
	n.delete(pod)
	n.notes("term", 1)
	n.deleteWithin(pod, 2)
	equal(t, "ending", ending(statusOf(n.awaitGone(pod), "main").State), "Error 137")
	equal(t, "alive", agent.Alive(pid), false)
}

func TestTerminationRunsPreStopThenContainersThenSidecarsInReverse(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	script := func(name string) string {
		return fmt.Sprintf(`trap 'sleep 0.3; note order %s; exit 0' TERM; note up yes; idle`, name)
	}
	pod := n.pod("ordered", script("main"))
	mainOf(pod).Lifecycle = &v1.Lifecycle{PreStop: hook("sleep 1; note order preStop")}
	pod.Spec.InitContainers = []v1.Container{n.sidecar("first", script("first")), n.sidecar("second", script("second"))}
	pod = n.run(pod)
	n.notes("up", 3)
	n.delete(pod)
	equal(t, "last phase", n.awaitGone(pod).Status.Phase, v1.PodSucceeded)
	equal(t, "order", n.notes("order", 1), []string{"preStop", "main", "second", "first"})
}

func TestHTTPHooksAreCalled(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	calls := &transcript{}
	port := intstr.FromInt32(serveHTTP(t, func(_ http.ResponseWriter, r *http.Request) { fmt.Fprintln(calls, r.URL.Path) }))
	pod := n.pod("hooked", idle)
	mainOf(pod).Lifecycle = &v1.Lifecycle{
		PostStart: &v1.LifecycleHandler{HTTPGet: &v1.HTTPGetAction{Path: "/started", Port: port}},
		PreStop:   &v1.LifecycleHandler{HTTPGet: &v1.HTTPGetAction{Path: "/stopping", Port: port}},
	}
	pod = n.run(pod)
	n.delete(pod)
	n.awaitGone(pod)
	equal(t, "calls", calls.String(), "/started\n/stopping\n")
}

func TestPitfallPodIsCleanedFromEveryPhase(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pending := n.pod("pending", idle)
	mount(pending, "missing", configMapVolume("missing"))
	initialising := n.pod("initialising", idle)
	initialising.Spec.InitContainers = []v1.Container{n.container("init", "note init $$; "+idle)}
	starting := n.pod("starting", idle)
	mainOf(starting).Lifecycle = &v1.Lifecycle{PostStart: hook("note hook $$; " + idle)}
	crashing := n.pod("crashing", "exit 1")
	crashing.Spec.RestartPolicy = v1.RestartPolicyAlways

	pods := []*v1.Pod{
		n.await(n.create(pending), "wait", waiting("ContainerCreating")),
		n.await(n.create(initialising), "initialise", running("init")),
		n.create(starting),
		n.await(n.create(crashing), "back off", waiting("CrashLoopBackOff")),
		n.await(n.create(n.pod("finished", "true")), "finish", finished),
	}
	pids := []int32{n.pid("init"), n.pid("hook")}
	for _, pod := range pods {
		n.delete(pod)
	}
	for _, pod := range pods {
		equal(t, pod.Name+" ended before it went", finished(n.awaitGone(pod)), true)
		n.awaitNoTraces(pod)
	}
	equal(t, "a process is alive", slices.ContainsFunc(pids, agent.Alive), false)
}

func TestPitfallPodRecreatedUnderTheSameNameSharesNothing(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	old := n.run(n.pod("same", `trap '' TERM; echo old; note old $$; await old-done; exit 9`))
	oldPID := n.pid("old")
	// The agent sees the two changes together, with the old process still running.
	n.proxy.cut()
	n.deleteWithin(old, 0)
	pod := n.create(n.pod("same", "echo new; note new $$; "+idle))
	n.proxy.restore()
	n.notes("new", 1)
	n.release("old-done")
	n.awaitDeath(oldPID)
	n.awaitNoTraces(old)

	n.await(pod, "be Ready", ready)
	equal(t, "logs", n.awaitLogs(pod, "new"), "new\n")
	now := n.get(pod)
	equal(t, "being deleted", now.DeletionTimestamp != nil, false)
	equal(t, "last state", statusOf(now, "main").LastTerminationState, v1.ContainerState{})
	equal(t, "shares a container ID", statusOf(now, "main").ContainerID == statusOf(old, "main").ContainerID, false)
	equal(t, "the new process is alive", agent.Alive(n.pid("new")), true)
}
