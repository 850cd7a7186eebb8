package upgrade

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// The first release gave host processes no cgroups.
func TestAdoptedProcessIsHeldToItsMemoryLimit(t *testing.T) {
	n := newNode(t, hostProcesses)
	n.install(setup.binaries[tools.Releases()[0]])
	n.Start()
	pod := n.pod("adopted", v1.RestartPolicyNever, `await grow; exec perl -e 'vec($held, 64 << 20, 8) = 1; sleep 3600'`)
	harness.MainOf(pod).Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("1"), v1.ResourceMemory: resource.MustParse("32Mi")}
	pod = n.Run(pod)

	n.Stop()
	n.install(n.today)
	n.Start()
	expect.Contains(t, "the event", n.AwaitEvent(pod, "LimitNotEnforced").Message, "CPU limit of container main")
	n.Release("grow")
	n.checkEnd(pod, "OOMKilled 137")
}
