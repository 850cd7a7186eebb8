package container

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

func (n node) expectEviction(pod *v1.Pod, cause string) {
	n.T.Helper()
	status := n.Await(pod, "be evicted", harness.Finished).Status
	expect.Equal(n.T, "outcome", fmt.Sprint(status.Phase, " ", status.Reason), "Failed Evicted")
	expect.Contains(n.T, "message", status.Message, cause)
}

func TestMemoryPressureEvictsAllButCriticalPods(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	critical := n.pod(idle)
	critical.Spec.PriorityClassName = "system-node-critical"
	critical, ordinary := n.Run(critical), n.Run(n.pod(idle))
	n.awaitCondition(v1.NodeMemoryPressure, v1.ConditionFalse)

	n.Stop()
	n.Env = append(n.Env, fmt.Sprint("VKUBELET_EVICTION_MEMORY=", n.Object().Status.Capacity.Memory().Value()-16<<20))
	n.Start()
	n.awaitCondition(v1.NodeMemoryPressure, v1.ConditionTrue)
	n.expectEviction(ordinary, "low on resource: memory")
	n.expectEviction(n.Create(n.pod(idle)), "MemoryPressure")
	expect.Equal(t, "the critical pod is ready", harness.Ready(n.Get(critical)), true)
}

func lists(image string) func(*v1.Node) bool {
	return func(node *v1.Node) bool {
		return slices.ContainsFunc(node.Status.Images, func(i v1.ContainerImage) bool { return slices.Contains(i.Names, image) })
	}
}

func TestDiskPressureCollectsImagesAndEvicts(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_EVICTION_DISK=50%", "VKUBELET_EVICTION_TRANSITION=1s")
	expect.NoError(t, os.Mkdir(n.StateDir(), 0o700))
	harness.Succeed(t, exec.Command("mount", "-t", "tmpfs", "-o", "size=100m,mode=700", "tmpfs", n.StateDir()))
	n.Start()

	unused := push(t, build(t, registry.Config{}, registry.Files{"/ballast": {Data: make([]byte, 10<<20)}}))
	user := n.Run(n.podOf(unused, idle))
	n.AwaitNode("list the image", lists(unused))
	n.remove(user)

	modest := n.Run(n.pod(idle))
	greedy := n.Create(n.pod("head -c 70000000 /dev/zero >/filler; " + idle))
	n.awaitCondition(v1.NodeDiskPressure, v1.ConditionTrue)
	n.expectEviction(greedy, "low on resource: ephemeral-storage")
	n.AwaitNode("drop the unused image", func(node *v1.Node) bool { return !lists(unused)(node) })
	n.awaitCondition(v1.NodeDiskPressure, v1.ConditionFalse)
	expect.Equal(t, "the modest pod", n.exec(modest, "echo still here"), "still here")
}

func TestPodOverItsStorageLimitIsEvicted(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.pod("head -c 3000000 /dev/zero >/data/filler; " + idle)
	harness.Mount(pod, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}})
	n.expectEviction(n.Create(pod), `"data" exceeds the limit`)
}
