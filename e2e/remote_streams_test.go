package e2e

import (
	"os/exec"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestRemoteStreamsAreProxied(t *testing.T) {
	t.Parallel()
	n := harness.StartRemote(t).StartHome()
	for name, check := range map[string]streamCheck{
		"Logs": checkRemoteLogs, "Exec": checkExec, "Attach": checkAttach, "PortForward": checkPortForward,
	} {
		t.Run(name, func(t *testing.T) {
			n := n.In(t)
			check(t, n, n.Command)
		})
	}
}

func checkRemoteLogs(t *testing.T, n *harness.Node, kubectl func(...string) *exec.Cmd) {
	pod := n.Pod("logs", `[ -e "$SCRATCH/crashed" ] || { note crashed yes; echo first run; exit 1; }; echo one; echo two; await more; echo three`)
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	pod = n.Await(n.Create(pod), "run again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	expect.Equal(t, "the last state", harness.Ending(harness.StatusOf(pod, "main").LastTerminationState), "Error 1")
	expect.Equal(t, "logs", n.AwaitLogs(pod, "two\n"), "one\ntwo\n")
	expect.Equal(t, "--previous", n.Kubectl("logs", "--previous", pod.Name), "first run\n")
	expect.Equal(t, "--tail=1", n.Kubectl("logs", "--tail=1", pod.Name), "two\n")
	expect.Equal(t, "--tail=0", n.Kubectl("logs", "--tail=0", pod.Name), "")

	follow := kubectl("logs", "--follow", pod.Name)
	out := harness.Follow(t, follow)
	out.Await(t, "two\n")
	n.Release("more")
	expect.NoError(t, follow.Wait())
	expect.Equal(t, "--follow", out.String(), "one\ntwo\nthree\n")
}
