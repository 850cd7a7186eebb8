package container

import (
	"syscall"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func TestOneMessageSaysAllThatTheHostLacks(t *testing.T) {
	t.Parallel()
	const nobody = 65534
	n := newBridgeNode(t, "PATH=/nowhere", "VKUBELET_CNI_BIN_DIR=/nowhere")
	n.AfterStop = nil
	n.User = &syscall.Credential{Uid: nobody, Gid: nobody}
	expect.NoError(t, n.GiveToUser())
	n.RefusesToStart(2, "needs root", "crun", "runc", "host-local", "install")
}

func TestHybridCgroupsGetRunc(t *testing.T) {
	if !isolate.Hybrid(t) {
		t.Skip("only a host with hybrid cgroups can show that layout")
	}
	n := newNode(t, "VKUBELET_OCI_RUNTIME=crun")
	n.RefusesToStart(2, "hybrid", "runc")

	n.Env = append(n.Env, "VKUBELET_OCI_RUNTIME=")
	n.Start()
	expect.Contains(t, "runtime", n.Object().Status.NodeInfo.ContainerRuntimeVersion, "runc://")
	pod := n.Run(n.limited(idle, nil, amounts("500m", "64Mi")))
	expect.Equal(t, "limits", n.exec(pod, showLimits), "50000 67108864")
	n.remove(pod)
	n.awaitNoPodTraces()
}
