package container

import (
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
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

	n.Kill()
	n.killKeeper()
	expect.NoError(t, unix.Kill(int(pid), unix.SIGKILL))
	n.AwaitDeath(pid)
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(n.StateDir()))
	expect.NoError(t, err)
	for _, mount := range mounts {
		_ = unix.Unmount(mount.Mountpoint, unix.MNT_DETACH) // It may have gone with the one above it.
	}

	n.Start()
	back := n.Await(pod, "come back", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	awaitAnswer(t, back.Status.PodIP, back)
	expect.Equal(t, "runs", strings.Fields(n.exec(back, "cat /kept/runs")), []string{"run", "run"})
	n.remove(back)
}
