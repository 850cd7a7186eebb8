package container

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

func (n node) expectEviction(pod *v1.Pod, cause string) (disruption v1.PodCondition) {
	n.T.Helper()
	pod = n.Await(pod, "be evicted", harness.Finished)
	status := pod.Status
	expect.Equal(n.T, "outcome", fmt.Sprint(status.Phase, " ", status.Reason), "Failed Evicted")
	expect.Contains(n.T, "message", status.Message, cause)
	return harness.PodCondition(pod, v1.DisruptionTarget)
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
	expect.Equal(t, "its disruption", n.expectEviction(ordinary, "low on resource: memory").Status, v1.ConditionTrue)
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
	expect.Equal(t, "its disruption", n.expectEviction(greedy, "low on resource: ephemeral-storage").Reason, v1.PodReasonTerminationByKubelet)
	n.AwaitNode("drop the unused image", func(node *v1.Node) bool { return !lists(unused)(node) })
	n.awaitCondition(v1.NodeDiskPressure, v1.ConditionFalse)
	expect.Equal(t, "the modest pod", n.exec(modest, "echo still here"), "still here")
}

func TestDiskPressureFallsOnWhatCausedIt(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_EVICTION_DISK=50%")
	disk := n.path("disk")
	expect.NoError(t, os.Mkdir(disk, 0o755))
	harness.Succeed(t, exec.Command("mount", "-t", "tmpfs", "-o", "size=60m", "tmpfs", disk))
	expect.NoError(t, os.Mkdir(disk+"/state", 0o700))
	expect.NoError(t, os.Mkdir(n.StateDir(), 0o700))
	harness.Succeed(t, exec.Command("mount", "--bind", disk+"/state", n.StateDir()))
	n.Env = append(n.Env, "VKUBELET_POD_LOG_DIR="+disk+"/pods")
	n.Start()
	bystander := n.Run(n.pod("echo one line; " + idle))

	huge := push(t, build(t, registry.Config{}, registry.Files{"/ballast": {Data: make([]byte, 40<<20)}}))
	tooBig := n.Create(n.podOf(huge, idle))
	n.Events.Await(t, "a pull that fails for lack of room", func(v harness.Version[*v1.Event]) bool {
		return v.Object.InvolvedObject.UID == tooBig.UID && strings.Contains(v.Object.Message, "no space left for the image")
	})
	n.remove(tooBig)

	// Others' data keeps the pressure on, whatever goes.
	noisy := n.Run(n.pod("yes $(seq -s '' 300) | head -c 5000000; " + idle))
	evicted := []*v1.Pod{noisy}
	for _, file := range []string{"/hidden", "/data/hidden"} {
		pod := n.pod(fmt.Sprintf("exec 3>%[1]s; rm %[1]s; head -c 3000000 /dev/zero >&3; %s", file, idle))
		harness.Mount(pod, "data", emptyDir())
		evicted = append(evicted, n.Run(pod))
	}
	n.write("disk/other-data", string(make([]byte, 35<<20)))
	for _, pod := range evicted {
		n.expectEviction(pod, "low on resource: ephemeral-storage")
	}
	n.awaitCondition(v1.NodeDiskPressure, v1.ConditionTrue)
	expect.Eventually(t, "the evicted pod's log and link to go", func(context.Context) error {
		if left, err := filepath.Glob(disk + "/*/*" + noisy.Name + "*"); err != nil || len(left) > 0 {
			return fmt.Errorf("left: %q, %w", left, err)
		}
		return nil
	})
	_, err := n.Admin.CoreV1().Pods(noisy.Namespace).GetLogs(noisy.Name, &v1.PodLogOptions{}).Stream(t.Context())
	expect.Contains(t, "the answer to kubectl logs", fmt.Sprint(err), "removed to free disk space")

	critical := n.pulling(push(t, marked(t, "needed")), v1.PullIfNotPresent)
	critical.Spec.PriorityClassName = "system-node-critical"
	harness.MainOf(critical).Command = []string{"sleep", "3600"}
	n.Run(critical)
	expect.Equal(t, "the idle pod's log", n.Kubectl("logs", bystander.Name), "one line\n")
	expect.Equal(t, "the idle pod", n.exec(bystander, "echo still here"), "still here")
}

func TestPodOverItsStorageLimitIsEvicted(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.pod("head -c 3000000 /dev/zero >/data/filler; " + idle)
	harness.Mount(pod, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}})
	expect.Equal(t, "its disruption", n.expectEviction(n.Create(pod), `"data" exceeds the limit`).Status, "")
}
