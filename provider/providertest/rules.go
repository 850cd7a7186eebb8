package providertest

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func nodeIsDescribed(s suite) {
	node, err := s.agent.Provider.Node(s.Context())
	if err != nil {
		s.Fatalf("Node: %v", err)
	}
	if !slices.Contains([]string{"linux", "windows", "darwin"}, node.OS) || node.Architecture == "" {
		s.Errorf("Node must give an OS and an architecture as Go spells them, got %q and %q", node.OS, node.Architecture)
	}
	for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory, v1.ResourcePods} {
		if capacity := node.Capacity[name]; capacity.Sign() <= 0 {
			s.Errorf("Node must give a capacity of %s", name)
		}
	}
	for name, reserved := range node.Reserved {
		if capacity := node.Capacity[name]; reserved.Cmp(capacity) > 0 {
			s.Errorf("Reserved must be part of Capacity, but %s is %s of %s", name, &reserved, &capacity)
		}
	}
	if listed := s.agent.List(); len(listed) > 0 {
		s.Errorf("List must be empty before any pod, got %v", listed)
	}
}

func checkRefusesWithARejection(s suite) {
	spec := s.server()
	spec.Spec.Volumes = []v1.Volume{{Name: "rare", VolumeSource: v1.VolumeSource{FC: &v1.FCVolumeSource{WWIDs: []string{"1"}}}}}
	spec.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "rare", MountPath: "/rare"}}
	err := s.refusal(spec)
	if err == nil {
		s.Skip("the provider accepts even a Fibre Channel volume; unless it honours every field, refuse the rest with package podspec")
	}
	if rejection, ok := errors.AsType[*provider.Rejection](err); !ok || rejection.Reason == "" || rejection.Message == "" {
		s.Errorf("Check must refuse with a *provider.Rejection that has a reason and a message, got %T: %v", err, err)
	}
}

func podStarts(s suite) {
	spec := s.server()
	spec.Spec.Containers = append(spec.Spec.Containers, Shell("a", s.Image, serveScript))
	if s.refusal(spec) != nil {
		spec = s.server()
	}
	pod := s.ready(spec)
	status := pod.Status
	if !status.SandboxReady {
		s.Error("a running pod must be SandboxReady")
	}
	for _, ip := range status.PodIPs {
		if _, err := netip.ParseAddr(ip); err != nil {
			s.Errorf("PodIPs must be addresses: %v", err)
		}
	}
	for i, c := range status.Containers {
		if c.Name != pod.Spec.Spec.Containers[i].Name {
			s.Errorf("containers must follow the order of the spec, got %s", describe(status))
		}
		if c.State.Running == nil || c.State.Running.StartedAt.IsZero() || c.Started == nil || !*c.Started ||
			c.ContainerID == "" || c.Image == "" || c.RestartCount != 0 {
			s.Errorf("a ready container must be running and started, with a start time, an ID, an image and no restart, got %s", describe(status))
		}
	}
	if len(status.Containers) > 1 && status.Containers[0].ContainerID == status.Containers[1].ContainerID {
		s.Error("each container must have an ID of its own")
	}
	if !slices.Contains(s.agent.List(), pod.Spec.UID) {
		s.Error("List must have a running pod")
	}
}

func syncIsIdempotent(s suite) {
	pod := s.agent.Start(s.server())
	pod.Sync()
	before := pod.AwaitReady()
	for range 3 {
		s.wantSameRun("a repeated Sync must change nothing", before, pod.Sync())
	}
}

func initContainersComeFirst(s suite) {
	spec := s.server()
	spec.Spec.InitContainers = []v1.Container{Shell("init", s.Image, "exit 0")}
	s.skipIfRefused(spec)
	status := s.ready(spec).Status
	if len(status.InitContainers) != 1 {
		s.Fatalf("an init container must be reported, got %s", describe(status))
	}
	exit, main := status.InitContainers[0].State.Terminated, status.Containers[0].State.Running
	if exit == nil || exit.ExitCode != 0 || main == nil || exit.FinishedAt.Unix() > main.StartedAt.Unix() {
		s.Errorf("an init container must have completed before the containers start, got %s", describe(status))
	}
}

func podCompletes(s suite) {
	for _, policy := range []v1.RestartPolicy{v1.RestartPolicyNever, v1.RestartPolicyOnFailure} {
		pod := s.agent.Start(s.pod(policy, "exit 0"))
		s.wantExit("a pod whose container exits with 0 must succeed", pod.AwaitFinished(), v1.PodSucceeded, 0)
		s.wantExit("Sync must not run a finished pod again", pod.Sync(), v1.PodSucceeded, 0)
		if !slices.Contains(s.agent.List(), pod.Spec.UID) {
			s.Error("List must have a finished pod until it is removed")
		}
	}
}

func exitCodeIsReported(s suite) {
	pod := s.agent.Start(s.pod(v1.RestartPolicyNever, "exit 7"))
	s.wantExit("a container's failure must fail a pod that never restarts", pod.AwaitFinished(), v1.PodFailed, 7)
}

func sameNameSharesNothing(s suite) {
	old := s.ready(s.server())
	oldID := old.Status.Containers[0].ContainerID
	successor := s.agent.Start(s.server())
	if s.KeyedByName {
		if successor.Status.Phase != v1.PodPending {
			s.Errorf("a pod must wait for the earlier one of its name, got %s", describe(successor.Status))
		}
		old.Stop(time.Second)
	}
	before := successor.AwaitReady()
	if oldID == before.Containers[0].ContainerID {
		s.Error("pods of one name and different UIDs must not share a container")
	}
	old.Stop(time.Second)
	old.AwaitFinished()
	old.Remove()
	s.wantSameRun("removing a pod must leave its namesake alone", before, successor.Sync())
	if !slices.Contains(s.agent.List(), successor.Spec.UID) {
		s.Error("removing a pod must leave its namesake in List")
	}
}

func reopeningAdopts(s suite) {
	s.skipIfNeverAdopts()
	pod := s.ready(s.server())
	before := pod.Status
	// A start time that is made up anew shows only in another second.
	time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
	s.agent.Reopen()
	if s.Durable && !slices.Contains(s.agent.List(), pod.Spec.UID) {
		s.Error("List must have a running pod after reopening, before any Sync")
	}
	s.wantSameRun("the first Sync after reopening must adopt the pod", before, pod.Sync())
	pod.Stop(time.Second)
	pod.AwaitFinished()
}

func reopeningReportsMissedExit(s suite) {
	s.skipIfNeverAdopts()
	const runTime = time.Second
	pod := s.agent.Start(s.pod(v1.RestartPolicyNever, "sleep 1; exit 3"))
	before := pod.Await("started", func(status provider.Status) bool {
		return len(status.Containers) == 1 && status.Containers[0].ContainerID != ""
	})
	s.agent.Close()
	// With the provider closed, there is nothing to ask whether the exit has come.
	time.Sleep(runTime + runTime/2)
	s.agent.Reopen()
	after := pod.AwaitFinished()
	s.wantExit("an exit while the provider was closed must be reported", after, v1.PodFailed, 3)
	if len(after.Containers) == 1 && after.Containers[0].ContainerID != before.Containers[0].ContainerID {
		s.Errorf("a container that never restarts must not run twice\nbefore: %s\nafter:  %s", describe(before), describe(after))
	}
}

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

// trapping starts a pod that traps SIGTERM, and waits until its log shows that the trap
// is set. It reports false if the provider has no such log.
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
	err := waiting.call()
	if _, rejected := errors.AsType[*provider.Rejection](err); rejected || waiting.Status.Finished() {
		s.Errorf("a pod whose inputs are unavailable must wait, got %s and error %v", describe(waiting.Status), err)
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
	if s.NeverRestarts || pod.Spec.Spec.RestartPolicy == v1.RestartPolicyNever {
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
	if !s.NeverAdopts {
		s.agent.Reopen()
	}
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

func logsAreServed(s suite) {
	if _, ok := s.agent.Provider.(provider.LogReader); !ok {
		s.Skip("the provider is no LogReader")
	}
	spec := s.pod(v1.RestartPolicyNever, `echo one; echo "$WORD"`)
	spec.Spec.Containers[0].Env = []v1.EnvVar{{Name: "WORD", Value: "two"}}
	pod := s.agent.Start(spec)
	pod.AwaitFinished()
	for _, c := range []struct {
		rule string
		opts provider.LogOptions
		want string
	}{
		{"a finished pod must keep its whole log", provider.LogOptions{}, "one\ntwo\n"},
		{"Follow must end with the run", provider.LogOptions{Follow: true}, "one\ntwo\n"},
		{"TailLines must keep the last lines", provider.LogOptions{TailLines: new(int64(1))}, "two\n"},
		{"TailLines of zero must keep none", provider.LogOptions{TailLines: new(int64(0))}, ""},
		{"LimitBytes must end the output", provider.LogOptions{LimitBytes: 2}, "on"},
	} {
		if got, err := pod.Logs("main", c.opts); err != nil || got != c.want {
			s.Errorf("%s: want %q, got %q and error %v", c.rule, c.want, got, err)
		}
	}
	if _, err := pod.Logs("main", provider.LogOptions{Previous: true}); !errors.Is(err, provider.ErrNotFound) {
		s.Errorf("the log of a run that never was must be ErrNotFound, got %v", err)
	}
	pod.Remove()
	if _, err := pod.Logs("main", provider.LogOptions{}); !errors.Is(err, provider.ErrNotFound) {
		s.Errorf("the log of a removed pod must be ErrNotFound, got %v", err)
	}
}

func execIsServed(s suite) {
	executor, ok := s.agent.Provider.(provider.Executor)
	if !ok {
		s.Skip("the provider is no Executor")
	}
	spec := s.server()
	spec.Spec.Containers[0].Env = []v1.EnvVar{{Name: "WORD", Value: "env"}}
	pod := s.ready(spec)
	ctx, cancel := context.WithTimeout(s.Context(), waitTimeout)
	defer cancel()

	var stdout, stderr strings.Builder
	err := executor.Exec(ctx, pod.Ref("main"), []string{"sh", "-c", `read line; echo "$line"; echo "$WORD" >&2; exit 5`},
		provider.Streams{Stdin: strings.NewReader("input\n"), Stdout: &stdout, Stderr: &stderr})
	if errors.Is(err, errors.ErrUnsupported) {
		s.Skip("the provider's runtime has no exec")
	}
	if exit, ok := errors.AsType[*provider.ExitError](err); !ok || exit.Code != 5 {
		s.Errorf("Exec must return the exit code 5 as an *ExitError, got %v", err)
	}
	if stdout.String() != "input\n" || stderr.String() != "env\n" {
		s.Errorf("Exec must join all three streams, in the container's environment: got stdout %q and stderr %q", &stdout, &stderr)
	}

	succeed := []string{"sh", "-c", "exit 0"}
	if err := executor.Exec(ctx, pod.Ref("main"), succeed, provider.Streams{}); err != nil {
		s.Errorf("Exec must work with no streams, got %v", err)
	}
	if err := executor.Exec(ctx, provider.ContainerRef{Pod: "unknown", Name: "main"}, succeed, provider.Streams{}); !errors.Is(err, provider.ErrNotFound) {
		s.Errorf("Exec in an unknown pod must be ErrNotFound, got %v", err)
	}
	pod.Stop(0)
	pod.AwaitFinished()
	if err := executor.Exec(ctx, pod.Ref("main"), succeed, provider.Streams{}); !errors.Is(err, provider.ErrNotRunning) {
		s.Errorf("Exec in a stopped container must be ErrNotRunning, got %v", err)
	}
}
