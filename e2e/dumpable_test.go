package e2e

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// The kernel gives root the /proc files of a process that is not dumpable.
func TestAgentIsNotDumpable(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has core handlers")
	}
	n := harness.NewNode(t)
	dropRoot(n)
	n.Start()
	pod := n.Run(n.Pod("neighbour", harness.Idle))
	expect.Equal(t, "the owner of the agent's memory", n.Kubectl("exec", pod.Name, "--", "sh", "-c", "stat -c %u /proc/$PPID/mem"), "0\n")
	runDoctor(n, fmt.Sprint("KUBELET_PORT=", n.Object().Status.DaemonEndpoints.KubeletEndpoint.Port)).healthy().has("ok agent running")
}
