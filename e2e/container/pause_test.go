package container

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestSharedProcessesOutliveARuntimeThatFailsForAWhile(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	crun, err := exec.LookPath("crun")
	expect.NoError(t, err)
	runtime := n.write("bin/crun", fmt.Sprintf("#!/bin/sh\n[ \"$3\" = state ] && [ -e %q ] && exit 1\nexec %q \"$@\"\n", n.Scratch("broken"), crun))
	expect.NoError(t, os.Chmod(runtime, 0o755))
	n.Env = append(n.Env, "VKUBELET_OCI_RUNTIME="+runtime)
	n.Start()
	pod := n.pod(`[ -e "$SCRATCH/crashed" ] || { await broken; note crashed yes; exit 1; }; ` + idle)
	pod.Spec.RestartPolicy, pod.Spec.ShareProcessNamespace = v1.RestartPolicyAlways, new(true)
	pod.Spec.Containers = append(pod.Spec.Containers, n.container("other", idle))
	pod = n.Run(pod)

	n.Release("broken")
	expect.Contains(t, "the wait", n.waits(pod, "CreateContainerError"), "crun state")
	expect.NoError(t, os.Remove(n.Scratch("broken")))
	back := n.Await(pod, "be Ready again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	expect.Equal(t, "the other container's restarts", harness.StatusOf(back, "other").RestartCount, 0)
}
