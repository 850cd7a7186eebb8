package contract

import (
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// The test control plane is too old to allow this resize.
func TestInitContainersAreResizedAsDeclared(t *testing.T) {
	busybox, err := images.PushBusybox(registry.Config{})
	expect.NoError(t, err)
	agent := providertest.NewAgent(t, withLastingState((&container.Settings{
		LogDir: "/var/log/pods", Network: network.Options{ConfDir: setting.Path(t.TempDir()), BinDirs: []string{os.Getenv("CNI_PATH")}},
		Supervisor: supervisor.Options{LogMaxSize: 1 << 20, LogMaxFiles: 2},
	}).Open))
	info, err := agent.Provider.Node(t.Context())
	expect.NoError(t, err)
	expect.Equal(t, "declared features", info.Features.Declared, []string{"InPlacePodVerticalScalingInitContainers"})

	limited := func(memory string) v1.ResourceRequirements {
		amounts := v1.ResourceList{v1.ResourceMemory: resource.MustParse(memory)}
		return v1.ResourceRequirements{Requests: amounts, Limits: amounts}
	}
	const showLimit = "cd /sys/fs/cgroup; trap exit TERM; while :; do cat memory.max memory/memory.limit_in_bytes 2>/dev/null; sleep 0.1; done"
	pod := agent.Start(&v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "resized"}, Spec: v1.PodSpec{
		HostNetwork:    true,
		InitContainers: []v1.Container{{Name: "init", Image: busybox, Command: []string{"sh", "-c", showLimit}, Resources: limited("32Mi")}},
		Containers:     []v1.Container{{Name: "main", Image: busybox, Resources: limited("32Mi")}},
	}})
	pod.Await("initialising", func(status provider.Status) bool {
		return len(status.InitContainers) > 0 && status.InitContainers[0].State.Running != nil
	})
	pod.AwaitLog("init", "33554432")
	pod.Spec.Spec.InitContainers[0].Resources = limited("64Mi")
	pod.Sync()
	pod.AwaitLog("init", "67108864")
	expect.Equal(t, "restarts", pod.Sync().InitContainers[0].RestartCount, 0)
}
