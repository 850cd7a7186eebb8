package container

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// The boot ID stays, as it does when the host is itself a container.
func TestPodsComeBackWhenEveryProcessAndMountIsLost(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.pod("echo run >>/kept/runs; hostname >/tmp/index.html; note pid $$; exec httpd -f -h /tmp")
	pod.Spec.RestartPolicy, pod.Spec.HostPID = v1.RestartPolicyAlways, true
	harness.Mount(pod, "kept", emptyDir())
	pod = n.Run(pod)
	pid := n.PID("pid")

	n.CutPower()
	n.AwaitDeath(pid)
	n.Start()
	back := n.Await(pod, "come back", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	awaitAnswer(t, back.Status.PodIP, back)
	expect.Equal(t, "runs", strings.Fields(n.exec(back, "cat /kept/runs")), []string{"run", "run"})
	n.remove(back)
}
