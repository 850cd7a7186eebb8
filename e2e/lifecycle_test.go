package e2e

import (
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestPodStatusAndEventsReadAsTheKubelets(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("plain", "await done"))
	for _, kind := range []v1.PodConditionType{v1.PodScheduled, v1.PodReadyToStartContainers, v1.PodInitialized, v1.ContainersReady} {
		expect.Equal(t, string(kind), harness.PodCondition(pod, kind).Status, v1.ConditionTrue)
	}
	expect.Equal(t, "phase", pod.Status.Phase, v1.PodRunning)
	expect.Equal(t, "host IP", pod.Status.HostIP, "127.0.0.1")
	expect.Equal(t, "pod IPs", pod.Status.PodIPs, []v1.PodIP{{IP: "127.0.0.1"}})
	expect.Equal(t, "has a start time", pod.Status.StartTime != nil, true)
	expect.Equal(t, "started", harness.StatusOf(pod, "main").Started, new(true))
	expect.Contains(t, "container ID", harness.StatusOf(pod, "main").ContainerID, "://")
	for reason, message := range map[string]string{"Created": "Created container: main", "Started": "Started container main"} {
		event := n.AwaitEvent(pod, reason)
		expect.Equal(t, "message", event.Message, message)
		expect.Equal(t, "field path", event.InvolvedObject.FieldPath, "spec.containers{main}")
		expect.Equal(t, "source", event.Source.Host, n.Name)
	}

	n.Release("done")
	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "phase", pod.Status.Phase, v1.PodSucceeded)
	expect.Equal(t, "ending", endingOf(pod), "Completed 0")
	expect.Equal(t, "reason for not being Ready", harness.PodCondition(pod, v1.PodReady).Reason, "PodCompleted")
}

func TestInitContainersRunInOrderBeforeTheRest(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("ordered", "note order main; cat shared/made")
	pod.Spec.InitContainers = []v1.Container{
		n.Container("first", "await go; note order first"),
		n.Container("second", "note order second; echo by-init >shared/made"),
	}
	harness.Mount(pod, "shared", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	pod = n.Await(n.Create(pod), "initialise", harness.Running("first"))
	expect.Equal(t, "phase", pod.Status.Phase, v1.PodPending)
	expect.Equal(t, "Initialized", harness.PodCondition(pod, v1.PodInitialized).Reason, "ContainersNotInitialized")
	expect.Equal(t, "main waits", harness.Waiting("PodInitializing")(pod), true)

	n.Release("go")
	n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "order", n.Notes("order", 3), []string{"first", "second", "main"})
	expect.Equal(t, "logs", n.Logs(pod), "by-init\n")
}

func TestFailedInitContainerFollowsTheRestartPolicy(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	never := n.Pod("never", "note ran yes")
	never.Spec.InitContainers = []v1.Container{n.Container("init", "exit 4")}
	never = n.Await(n.Create(never), "finish", harness.Finished)
	expect.Equal(t, "phase", never.Status.Phase, v1.PodFailed)
	expect.Equal(t, "ending", harness.Ending(harness.StatusOf(never, "init").State), "Error 4")
	expect.Equal(t, "main ran", exists(n.Scratch("ran")), false)

	always := n.Pod("always", harness.Idle)
	always.Spec.RestartPolicy = v1.RestartPolicyAlways
	always.Spec.InitContainers = []v1.Container{n.Container("init", `[ -e "$SCRATCH/tried" ] || { note tried yes; exit 4; }`)}
	expect.Equal(t, "restarts of the init container", harness.StatusOf(n.Run(always), "init").RestartCount, 1)
}

func TestSidecarStartsFirstRestartsAndEndsWithTheJob(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("job", "note main yes; await done")
	sidecar := n.Sidecar("sidecar", `[ -e "$SCRATCH/crashed" ] || { await crash; note crashed yes; exit 1; }; `+harness.Idle)
	sidecar.StartupProbe = probe(fileExists(n.Scratch("up")), 1000)
	pod.Spec.InitContainers = []v1.Container{sidecar}
	pod = n.Create(pod)
	n.AwaitEvent(pod, "Unhealthy")
	expect.Equal(t, "main ran before the sidecar had started", exists(n.Scratch("main")), false)

	n.Release("up")
	n.Await(pod, "be Ready", harness.Ready)
	n.Release("crash")
	n.Await(pod, "restart its sidecar", func(pod *v1.Pod) bool {
		return harness.StatusOf(pod, "sidecar").RestartCount == 1 && harness.Ready(pod)
	})
	n.Release("done")
	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "phase", pod.Status.Phase, v1.PodSucceeded)
	expect.Equal(t, "the sidecar's ending", harness.Ending(harness.StatusOf(pod, "sidecar").State), "Error 143")
}

func TestRestartPolicies(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	create := func(name string, policy v1.RestartPolicy, script string) *v1.Pod {
		pod := n.Pod(name, script)
		pod.Spec.RestartPolicy = policy
		return n.Create(pod)
	}
	never := create("never", v1.RestartPolicyNever, "note never $$; exit 3")
	onFailure := create("on-failure", v1.RestartPolicyOnFailure, `[ -e "$SCRATCH/tried" ] || { note tried yes; exit 3; }`)
	always := create("always", v1.RestartPolicyAlways, "true")
	crashing := create("crashing", v1.RestartPolicyAlways, "exit 5")

	never = n.Await(never, "finish", harness.Finished)
	expect.Equal(t, "Never: phase", never.Status.Phase, v1.PodFailed)
	expect.Equal(t, "Never: ending", endingOf(never), "Error 3")

	onFailure = n.Await(onFailure, "finish", harness.Finished)
	expect.Equal(t, "OnFailure: phase", onFailure.Status.Phase, v1.PodSucceeded)
	expect.Equal(t, "OnFailure: restarts", harness.StatusOf(onFailure, "main").RestartCount, 1)

	expect.Equal(t, "Always: phase", n.Await(always, "restart", harness.Restarted).Status.Phase, v1.PodRunning)

	crashing = n.Await(crashing, "back off", harness.Waiting("CrashLoopBackOff"))
	expect.Equal(t, "last ending", harness.Ending(harness.StatusOf(crashing, "main").LastTerminationState), "Error 5")
	expect.Contains(t, "the event", n.AwaitEvent(crashing, "BackOff").Message, "Back-off restarting failed container main")
	expect.Equal(t, "Never: runs", len(n.Notes("never", 1)), 1)
}

func TestMissingProgramIsAStartError(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("missing", "")
	harness.MainOf(pod).Command = []string{"no-such-program"}
	state := harness.StatusOf(n.Await(n.Create(pod), "finish", harness.Finished), "main").State
	if harness.Ending(state) != "StartError 128" {
		t.Fatalf("the container is %v", state)
	}
	expect.Contains(t, "the message", state.Terminated.Message, "no-such-program")
}

func TestPostStartHook(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	slow := n.Pod("slow", harness.Idle)
	harness.MainOf(slow).Lifecycle = &v1.Lifecycle{PostStart: harness.Hook("note hook began; await go")}
	slow = n.Create(slow)
	n.Notes("hook", 1)

	failing := n.Pod("failing", harness.Idle)
	harness.MainOf(failing).Lifecycle = &v1.Lifecycle{PostStart: harness.Hook("exit 1")}
	failing = n.Await(n.Create(failing), "finish", harness.Finished)
	expect.Equal(t, "phase after a failed hook", failing.Status.Phase, v1.PodFailed)
	n.AwaitEvent(failing, "FailedPostStartHook")

	expect.Equal(t, "Ready during the hook", harness.Ready(n.Get(slow)), false)
	n.Release("go")
	n.Await(slow, "be Ready", harness.Ready)
}

func TestActiveDeadlineFailsThePod(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("late", "note pid $$; "+harness.Idle))
	pid := n.PID("pid")
	n.Patch(pod, `{"spec": {"activeDeadlineSeconds": 3}}`)
	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "phase", pod.Status.Phase, v1.PodFailed)
	expect.Equal(t, "reason", pod.Status.Reason, "DeadlineExceeded")
	n.AwaitEvent(pod, "DeadlineExceeded")
	n.AwaitDeath(pid)
}

func TestTerminationMessages(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("messages", `printf 'from the file' >"$CONTAINER_SANDBOX_MOUNT_POINT/dev/termination-log"`)
	custom := n.Container("custom", `printf elsewhere >"$CONTAINER_SANDBOX_MOUNT_POINT/out/why"`)
	custom.TerminationMessagePath = "/out/why"
	failed, succeeded := n.Container("failed", "echo from the log; exit 1"), n.Container("succeeded", "echo not shown")
	failed.TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
	succeeded.TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
	pod.Spec.Containers = append(pod.Spec.Containers, custom, failed, succeeded)

	got := map[string]string{}
	for _, status := range n.Await(n.Create(pod), "finish", harness.Finished).Status.ContainerStatuses {
		if status.State.Terminated != nil {
			got[status.Name] = status.State.Terminated.Message
		}
	}
	expect.Equal(t, "messages", got, map[string]string{"main": "from the file", "custom": "elsewhere", "failed": "from the log\n", "succeeded": ""})
}

func TestImageChangeRestartsThatContainerAndIsObserved(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("changing", harness.Idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.Containers = append(pod.Spec.Containers, n.Container("other", harness.Idle))
	before := n.Run(pod)
	expect.Equal(t, "observed generation", before.Status.ObservedGeneration, 1)

	n.Patch(before, `{"spec": {"containers": [{"name": "main", "image": "second"}]}}`)
	after := n.Await(before, "restart", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	expect.Contains(t, "image", harness.StatusOf(after, "main").Image, "second")
	expect.Equal(t, "observed generation", after.Status.ObservedGeneration, 2)
	expect.Equal(t, "the other container", harness.StatusOf(after, "other"), harness.StatusOf(before, "other"))
}

func TestPitfallOthersPodFieldsAndReadinessGatesAreKept(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	const gate = "example.com/gate"
	pod := n.Pod("gated", "await done")
	pod.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: gate}}
	pod = n.Await(n.Create(pod), "have ready containers", func(pod *v1.Pod) bool {
		return harness.PodCondition(pod, v1.ContainersReady).Status == v1.ConditionTrue
	})
	expect.Equal(t, "reason for not being Ready", harness.PodCondition(pod, v1.PodReady).Reason, "ReadinessGatesNotReady")

	n.Patch(pod, `{"metadata": {"labels": {"theirs": "yes"}, "annotations": {"theirs": "yes"}}}`)
	n.Patch(pod, `{"status": {"conditions": [{"type": "`+gate+`", "status": "True"}, {"type": "Theirs", "status": "True"}]}}`, "status")
	n.Await(pod, "be Ready", harness.Ready)
	n.Patch(pod, `{"status": {"conditions": [{"type": "`+gate+`", "status": "False"}]}}`, "status")
	n.Await(pod, "not be Ready", harness.NotReady)

	n.Release("done")
	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "label", pod.Labels["theirs"], "yes")
	expect.Equal(t, "annotation", pod.Annotations["theirs"], "yes")
	expect.Equal(t, "condition", harness.PodCondition(pod, "Theirs").Status, v1.ConditionTrue)
}

func TestPitfallPhaseNeverMovesBackwards(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("failed-by-another", "note pid $$; "+harness.Idle))
	pid := n.PID("pid")
	n.Patch(pod, `{"status": {"phase": "Failed"}}`, "status")
	n.AwaitDeath(pid)
	n.Kill()
	n.Start()
	n.Delete(pod)
	n.AwaitGone(pod)

	var phases []v1.PodPhase
	for _, version := range n.PodHistory.Of(pod.UID) {
		phases = append(phases, version.Status.Phase)
	}
	expect.Equal(t, "phases", slices.Compact(phases), []v1.PodPhase{v1.PodPending, v1.PodRunning, v1.PodFailed})
	expect.Equal(t, "runs", len(n.Notes("pid", 1)), 1)
}
