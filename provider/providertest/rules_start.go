package providertest

import (
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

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

func podStarts(s suite) {
	pod := s.ready(NewPod("pod", v1.RestartPolicyAlways, Shell("z", s.Image, serveScript), Shell("a", s.Image, serveScript)))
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
	if status.Containers[0].ContainerID == status.Containers[1].ContainerID {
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
