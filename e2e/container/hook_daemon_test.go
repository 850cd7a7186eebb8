package container

import (
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// Among the host's processes a daemon falls to the runtime, and crun would wait for it.
func TestHookStartsADaemonAmongTheHostsProcesses(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_OCI_RUNTIME=crun")
	n.Start()
	pod := n.pod(idle)
	pod.Spec.HostPID = true
	harness.MainOf(pod).Lifecycle = &v1.Lifecycle{PostStart: harness.Hook("setsid sleep 600 >/dev/null 2>&1 & note daemon $!")}
	pod = n.Run(pod)
	daemon := n.PID("daemon")
	expect.NoError(t, syscall.Kill(int(daemon), 0))

	n.remove(pod)
	n.AwaitDeath(daemon)
}
