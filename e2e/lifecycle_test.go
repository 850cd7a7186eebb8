package e2e

import (
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestPodStatusAndEventsReadAsTheKubelets(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.run(n.pod("plain", "await done"))
	for _, kind := range []v1.PodConditionType{v1.PodScheduled, v1.PodReadyToStartContainers, v1.PodInitialized, v1.ContainersReady} {
		equal(t, string(kind), podCondition(pod, kind).Status, v1.ConditionTrue)
	}
	equal(t, "phase", pod.Status.Phase, v1.PodRunning)
	equal(t, "host IP", pod.Status.HostIP, "127.0.0.1")
	equal(t, "pod IPs", pod.Status.PodIPs, []v1.PodIP{{IP: "127.0.0.1"}})
	equal(t, "has a start time", pod.Status.StartTime != nil, true)
	equal(t, "started", statusOf(pod, "main").Started, new(true))
	contains(t, "container ID", statusOf(pod, "main").ContainerID, "://")
	for reason, message := range map[string]string{"Created": "Created container: main", "Started": "Started container main"} {
		event := n.awaitEvent(pod, reason)
		equal(t, "message", event.Message, message)
		equal(t, "field path", event.InvolvedObject.FieldPath, "spec.containers{main}")
		equal(t, "source", event.Source.Host, n.Name)
	}

	n.release("done")
	pod = n.await(pod, "finish", finished)
	equal(t, "phase", pod.Status.Phase, v1.PodSucceeded)
	equal(t, "ending", ending(statusOf(pod, "main").State), "Completed 0")
	equal(t, "reason for not being Ready", podCondition(pod, v1.PodReady).Reason, "PodCompleted")
}

func TestInitContainersRunInOrderBeforeTheRest(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("ordered", "note order main; cat shared/made")
	pod.Spec.InitContainers = []v1.Container{
		n.container("first", "await go; note order first"),
		n.container("second", "note order second; echo by-init >shared/made"),
	}
	mount(pod, "shared", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	pod = n.await(n.create(pod), "initialise", running("first"))
	equal(t, "phase", pod.Status.Phase, v1.PodPending)
	equal(t, "Initialized", podCondition(pod, v1.PodInitialized).Reason, "ContainersNotInitialized")
	equal(t, "main waits", waiting("PodInitializing")(pod), true)

	n.release("go")
	n.await(pod, "finish", finished)
	equal(t, "order", n.notes("order", 3), []string{"first", "second", "main"})
	equal(t, "logs", n.logs(pod), "by-init\n")
}

func TestFailedInitContainerFollowsTheRestartPolicy(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	never := n.pod("never", "note ran yes")
	never.Spec.InitContainers = []v1.Container{n.container("init", "exit 4")}
	never = n.await(n.create(never), "finish", finished)
	equal(t, "phase", never.Status.Phase, v1.PodFailed)
	equal(t, "ending", ending(statusOf(never, "init").State), "Error 4")
	equal(t, "main ran", exists(n.scratch("ran")), false)

	always := n.pod("always", idle)
	always.Spec.RestartPolicy = v1.RestartPolicyAlways
	always.Spec.InitContainers = []v1.Container{n.container("init", `[ -e "$SCRATCH/tried" ] || { note tried yes; exit 4; }`)}
	equal(t, "restarts of the init container", statusOf(n.run(always), "init").RestartCount, 1)
}

func TestSidecarStartsFirstRestartsAndEndsWithTheJob(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("job", "note main yes; await done")
	sidecar := n.sidecar("sidecar", `[ -e "$SCRATCH/crashed" ] || { await crash; note crashed yes; exit 1; }; `+idle)
	sidecar.StartupProbe = probe(fileExists(n.scratch("up")), 1000)
	pod.Spec.InitContainers = []v1.Container{sidecar}
	pod = n.create(pod)
	n.awaitEvent(pod, "Unhealthy")
	equal(t, "main ran before the sidecar had started", exists(n.scratch("main")), false)

	n.release("up")
	n.await(pod, "be Ready", ready)
	n.release("crash")
	n.await(pod, "restart its sidecar", func(pod *v1.Pod) bool { return statusOf(pod, "sidecar").RestartCount == 1 && ready(pod) })
	n.release("done")
	pod = n.await(pod, "finish", finished)
	equal(t, "phase", pod.Status.Phase, v1.PodSucceeded)
	equal(t, "the sidecar's ending", ending(statusOf(pod, "sidecar").State), "Error 143")
}

func TestRestartPolicies(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	create := func(name string, policy v1.RestartPolicy, script string) *v1.Pod {
		pod := n.pod(name, script)
		pod.Spec.RestartPolicy = policy
		return n.create(pod)
	}
	never := create("never", v1.RestartPolicyNever, "note never $$; exit 3")
	onFailure := create("on-failure", v1.RestartPolicyOnFailure, `[ -e "$SCRATCH/tried" ] || { note tried yes; exit 3; }`)
	always := create("always", v1.RestartPolicyAlways, "true")
	crashing := create("crashing", v1.RestartPolicyAlways, "exit 5")

	never = n.await(never, "finish", finished)
	equal(t, "Never: phase", never.Status.Phase, v1.PodFailed)
	equal(t, "Never: ending", ending(statusOf(never, "main").State), "Error 3")

	onFailure = n.await(onFailure, "finish", finished)
	equal(t, "OnFailure: phase", onFailure.Status.Phase, v1.PodSucceeded)
	equal(t, "OnFailure: restarts", statusOf(onFailure, "main").RestartCount, 1)

	equal(t, "Always: phase", n.await(always, "restart", restarted).Status.Phase, v1.PodRunning)

	crashing = n.await(crashing, "back off", waiting("CrashLoopBackOff"))
	equal(t, "last ending", ending(statusOf(crashing, "main").LastTerminationState), "Error 5")
	contains(t, "the event", n.awaitEvent(crashing, "BackOff").Message, "Back-off restarting failed container main")
	equal(t, "Never: runs", len(n.notes("never", 1)), 1)
}

func TestMissingProgramIsAStartError(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("missing", "")
	mainOf(pod).Command = []string{"no-such-program"}
	state := statusOf(n.await(n.create(pod), "finish", finished), "main").State
	if ending(state) != "StartError 128" {
		t.Fatalf("the container is %v", state)
	}
	contains(t, "the message", state.Terminated.Message, "no-such-program")
}

func TestPostStartHook(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	slow := n.pod("slow", idle)
	mainOf(slow).Lifecycle = &v1.Lifecycle{PostStart: hook("note hook began; await go")}
	slow = n.create(slow)
	n.notes("hook", 1)

	failing := n.pod("failing", idle)
	mainOf(failing).Lifecycle = &v1.Lifecycle{PostStart: hook("exit 1")}
	failing = n.await(n.create(failing), "finish", finished)
	equal(t, "phase after a failed hook", failing.Status.Phase, v1.PodFailed)
	n.awaitEvent(failing, "FailedPostStartHook")

	equal(t, "Ready during the hook", ready(n.get(slow)), false)
	n.release("go")
	n.await(slow, "be Ready", ready)
}

func TestActiveDeadlineFailsThePod(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.run(n.pod("late", "note pid $$; "+idle))
	pid := n.pid("pid")
	n.patch(pod, `{"spec": {"activeDeadlineSeconds": 3}}`)
	pod = n.await(pod, "finish", finished)
	equal(t, "phase", pod.Status.Phase, v1.PodFailed)
	equal(t, "reason", pod.Status.Reason, "DeadlineExceeded")
	n.awaitEvent(pod, "DeadlineExceeded")
	n.awaitDeath(pid)
}

func TestTerminationMessages(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("messages", `printf 'from the file' >"$CONTAINER_SANDBOX_MOUNT_POINT/dev/termination-log"`)
	custom := n.container("custom", `printf elsewhere >"$CONTAINER_SANDBOX_MOUNT_POINT/out/why"`)
	custom.TerminationMessagePath = "/out/why"
	failed, succeeded := n.container("failed", "echo from the log; exit 1"), n.container("succeeded", "echo not shown")
	failed.TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
	succeeded.TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
	pod.Spec.Containers = append(pod.Spec.Containers, custom, failed, succeeded)

	got := map[string]string{}
	for _, status := range n.await(n.create(pod), "finish", finished).Status.ContainerStatuses {
		if status.State.Terminated != nil {
			got[status.Name] = status.State.Terminated.Message
		}
	}
	equal(t, "messages", got, map[string]string{"main": "from the file", "custom": "elsewhere", "failed": "from the log\n", "succeeded": ""})
}

func TestImageChangeRestartsThatContainerAndIsObserved(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("changing", idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.Containers = append(pod.Spec.Containers, n.container("other", idle))
	before := n.run(pod)
	equal(t, "observed generation", before.Status.ObservedGeneration, 1)

	n.patch(before, `{"spec": {"containers": [{"name": "main", "image": "second"}]}}`)
	after := n.await(before, "restart", func(pod *v1.Pod) bool { return restarted(pod) && ready(pod) })
	contains(t, "image", statusOf(after, "main").Image, "second")
	equal(t, "observed generation", after.Status.ObservedGeneration, 2)
	equal(t, "the other container", statusOf(after, "other"), statusOf(before, "other"))
}

func TestPitfallOthersPodFieldsAndReadinessGatesAreKept(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	const gate = "example.com/gate"
	pod := n.pod("gated", "await done")
	pod.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: gate}}
	pod = n.await(n.create(pod), "have ready containers", func(pod *v1.Pod) bool {
		return podCondition(pod, v1.ContainersReady).Status == v1.ConditionTrue
	})
	equal(t, "reason for not being Ready", podCondition(pod, v1.PodReady).Reason, "ReadinessGatesNotReady")

	n.patch(pod, `{"metadata": {"labels": {"theirs": "yes"}, "annotations": {"theirs": "yes"}}}`)
	n.patch(pod, `{"status": {"conditions": [{"type": "`+gate+`", "status": "True"}, {"type": "Theirs", "status": "True"}]}}`, "status")
	n.await(pod, "be Ready", ready)
	n.patch(pod, `{"status": {"conditions": [{"type": "`+gate+`", "status": "False"}]}}`, "status")
	n.await(pod, "not be Ready", notReady)

	n.release("done")
	pod = n.await(pod, "finish", finished)
	equal(t, "label", pod.Labels["theirs"], "yes")
	equal(t, "annotation", pod.Annotations["theirs"], "yes")
	equal(t, "condition", podCondition(pod, "Theirs").Status, v1.ConditionTrue)
}

func TestPitfallPhaseNeverMovesBackwards(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.run(n.pod("failed-by-another", "note pid $$; "+idle))
	pid := n.pid("pid")
	n.patch(pod, `{"status": {"phase": "Failed"}}`, "status")
	n.awaitDeath(pid)
	n.kill()
	n.start()
	n.delete(pod)
	n.awaitGone(pod)

	var phases []v1.PodPhase
	for _, version := range n.podHistory.of(pod.UID) {
		phases = append(phases, version.Status.Phase)
	}
	equal(t, "phases", slices.Compact(phases), []v1.PodPhase{v1.PodPending, v1.PodRunning, v1.PodFailed})
	equal(t, "runs", len(n.notes("pid", 1)), 1)
}
