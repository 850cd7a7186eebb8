package slurm

import (
	"fmt"
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

// exitsWith runs until SIGTERM, and notes each of its runs.
func exitsWith(name string, code int) string {
	return fmt.Sprintf("trap 'exit %d' TERM; note %s-runs once; idle", code, name)
}

// runUntilStopped returns once the pod's trap is set.
func (n node) runUntilStopped(pod *v1.Pod) *v1.Pod {
	n.T.Helper()
	pod = n.Run(pod)
	n.Notes(pod.Name+"-runs", 1)
	return pod
}

// expectFailure waits for the pod's end. ending is that of its container, as harness.Ending gives it.
func (n node) expectFailure(pod *v1.Pod, reason, ending string, disrupted bool) {
	n.T.Helper()
	pod = n.Await(pod, "fail", harness.Finished)
	expect.Equal(n.T, "the end of pod "+pod.Name,
		fmt.Sprint(pod.Status.Phase, " ", pod.Status.Reason, ", ", harness.Ending(harness.StatusOf(pod, "main").State)), "Failed "+reason+", "+ending)
	expect.Equal(n.T, "DisruptionTarget of pod "+pod.Name, harness.PodCondition(pod, v1.DisruptionTarget).Status == v1.ConditionTrue, disrupted)
}

func TestSlurmEndsJobs(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	admin := slurmsite.Admin()
	scenario := func(name string, run func(t *testing.T, n node)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, n.in(t))
		})
	}
	scenario("scancel", func(t *testing.T, n node) {
		pod := n.runUntilStopped(n.pod("cancelled", exitsWith("cancelled", 0)))
		job := n.awaitJob(pod)
		expect.Contains(t, "a running pod's message", pod.Status.Message, "job "+job.id, slurmsite.ComputeHost)
		runAs(t, slurmsite.User(), "scancel", job.id)
		n.expectFailure(pod, "Cancelled", "Completed 0", false)
	})
	scenario("time limit", func(t *testing.T, n node) {
		pod := n.pod("timed", exitsWith("timed", 0))
		pod.Spec.TerminationGracePeriodSeconds = new(int64(45))
		pod = n.runUntilStopped(pod)
		runAs(t, admin, "scontrol", "update", "JobId="+n.awaitJob(pod).id, "TimeLimit=1")
		n.expectFailure(pod, "TimeLimitExceeded", "Completed 0", false)
	})
	scenario("out of memory", func(t *testing.T, n node) {
		if !site.EnforcesMemory {
			t.Skip("this site does not limit a job's memory")
		}
		pod := n.Create(withLimit(n.pod("greedy", "exec tail /dev/zero"), v1.ResourceMemory, "32Mi"))
		ended := n.Await(pod, "fail", harness.Finished)
		expect.Equal(t, "its container's end", harness.Ending(harness.StatusOf(ended, "main").State), "OOMKilled 137")
	})
	scenario("suspension", func(t *testing.T, n node) {
		pod := n.runUntilStopped(n.pod("suspended", exitsWith("suspended", 0)))
		runAs(t, admin, "scontrol", "suspend", n.awaitJob(pod).id)
		expect.Equal(t, "its reason", n.Await(pod, "be unready", harness.NotReady).Status.Reason, "JobSuspended")
		runAs(t, admin, "scontrol", "resume", n.awaitJob(pod).id)
		n.Await(pod, "be Ready again", harness.Ready)
	})
	scenario("requeue", func(t *testing.T, n node) {
		pod := n.runUntilStopped(n.pod("requeued", exitsWith("requeued", 5)))
		id := n.awaitJob(pod).id
		runAs(t, admin, "scontrol", "update", "JobId="+id, "Requeue=1")
		runAs(t, admin, "scontrol", "requeue", id)
		n.expectFailure(pod, "Requeued", "Error 5", true)
		n.awaitJobStates(pod, "CANCELLED")
		expect.Equal(t, "its runs", n.Notes("requeued-runs", 1), []string{"once"})
	})
}

func TestSiteFails(t *testing.T) {
	n := startNode(t)

	preempted := n.runUntilStopped(withLimit(n.pod("preempted", exitsWith("preempted", 4)), "nvidia.com/gpu", "1"))
	occupy(t, "--partition="+slurmsite.UrgentPartition, fmt.Sprint("--gres=gpu:", slurmsite.GPUs))()
	n.expectFailure(preempted, "Preempted", "Error 4", true)

	steady, ending := n.runUntilStopped(n.pod("steady", exitsWith("steady", 0))), n.Run(n.pod("ending", "await end"))
	func() {
		site.StopController()
		defer func() { expect.NoError(t, site.StartController(t.Context())) }()
		n.AwaitNode("say that Slurm is away", func(node *v1.Node) bool {
			return harness.NodeCondition(node, v1.NodeNetworkUnavailable).Status == v1.ConditionTrue
		})
		n.Await(n.Create(n.pod("waiting", "note waiting-runs once")), "wait for Slurm", harness.Waiting("SlurmUnreachable"))
		expect.Equal(t, "exec with no controller", n.exec(steady, "echo here"), "here")
		n.Release("end")
		expect.Equal(t, "a pod's end with no controller", n.Await(ending, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
	}()
	n.Notes("waiting-runs", 1)
	n.AwaitNode("say that Slurm is back", func(node *v1.Node) bool {
		return harness.NodeCondition(node, v1.NodeNetworkUnavailable).Status != v1.ConditionTrue
	})
	n.expectReadyThroughout(steady)

	expect.NoError(t, site.KillNode(t.Context()))
	defer func() { expect.NoError(t, site.StartNode(t.Context())) }()
	n.expectFailure(steady, "NodeFailure", "ContainerStatusUnknown 137", true)
}

func (n node) expectReadyThroughout(pod *v1.Pod) {
	n.T.Helper()
	wasReady := false
	for _, version := range n.PodHistory.Of(pod.UID) {
		ready := harness.StatusOf(version, "main").Ready
		if wasReady && !ready {
			n.T.Errorf("pod %s became unready: %s: %s", pod.Name, version.Status.Reason, version.Status.Message)
		}
		wasReady = ready
	}
}

// A standby has none of its predecessor's state, and by the time that it leads, Slurm has forgotten the jobs that ended.
func TestStandbyTakesOverLate(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_LEADER_ELECT=true")
	n.ActAs(controlplane.Admin())
	n.wrap("squeue", `for arg; do shift; [ "$arg" = --states=all ] || set -- "$@" "$arg"; done`)
	n.wrap("sbatch", `case "$*" in */queued\ *) set -- --hold "$@" ;; esac`)
	n.Start()
	steady := n.runUntilStopped(n.pod("steady", exitsWith("steady", 0)))
	cancelled := n.runUntilStopped(n.pod("cancelled", exitsWith("cancelled", 6)))
	ending := n.Run(n.pod("ending", "await end; echo last words; exit 3"))
	queued := n.Await(n.Create(n.pod("queued", "note queued-runs once")), "be queued", isHeld)
	n.Stop()

	n.Release("end")
	runAs(t, slurmsite.User(), "scancel", n.awaitJob(cancelled).id)
	runAs(t, slurmsite.User(), "scontrol", "release", n.awaitJob(queued).id)
	n.Notes("queued-runs", 1)
	n.awaitJobStates(cancelled, "CANCELLED")

	standby, user := n.Standby(), slurmsite.User()
	standby.User = user.Credential()
	expect.NoError(t, os.Chown(standby.Dir, user.UID, user.UID))
	expect.NoError(t, os.Chown(standby.Kubeconfig(), user.UID, user.UID))
	standby.Start()
	n.expectFailure(ending, "", "Error 3", false)
	expect.Equal(t, "its log", n.Logs(ending), "last words\n")
	n.expectFailure(cancelled, "Cancelled", "Error 6", false)
	expect.Equal(t, "the pod that ran with no agent", n.Await(queued, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
	expect.Equal(t, "its jobs", len(n.jobStates(queued)), 1)
	expect.Equal(t, "exec through the standby", n.exec(steady, "echo here"), "here")
	n.expectReadyThroughout(steady)

	n.Delete(steady)
	expect.Equal(t, "a deleted pod's end", harness.Ending(harness.StatusOf(n.AwaitGone(steady), "main").State), "Completed 0")
	n.awaitNoFiles(steady)
}

// The compute node finds no agent on its own loopback, so all goes through the shared folder and Slurm.
func TestJobsThatCannotReachTheAgent(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_SLURM_ADVERTISE_ADDRESS=127.0.0.1")
	n.expectFailure(n.Create(n.pod("ending", "exit 3")), "", "Error 3", false)

	deleted := n.runUntilStopped(n.pod("deleted", exitsWith("deleted", 4)))
	n.Delete(deleted)
	expect.Equal(t, "a deleted pod's end", harness.Ending(harness.StatusOf(n.AwaitGone(deleted), "main").State), "Error 4")
	n.awaitNoFiles(deleted)

	steady := n.runUntilStopped(n.pod("steady", exitsWith("steady", 0)))
	expect.Equal(t, "the reason of a pod with no link", n.Await(steady, "be unready", harness.NotReady).Status.Reason, "JobUnreachable")
	n.Kill()
	n.Env = append(n.Env, "VKUBELET_SLURM_ADVERTISE_ADDRESS="+slurmsite.LoginHost)
	n.Start()
	n.Await(steady, "be Ready once its job has found the agent", harness.Ready)
	expect.Equal(t, "exec", n.exec(steady, "echo here"), "here")
}
