package supervisor_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// checkingBench refuses what the container provider's table does, and hostPID once its node forbids that.
type checkingBench struct {
	*bench
	forbidsHostPID atomic.Bool
}

func (b *checkingBench) Check(pod *v1.Pod) error {
	refused := podspec.ContainerProvider().Refusals(pod)
	refused.AddNodeLocal(b.forbidsHostPID.Load() && pod.Spec.HostPID, field.NewPath("spec", "hostPID"), "this node forbids it")
	return refused.Err()
}

func TestOnlyTheNodesSettingsKeepAnAdmittedPodFromRestarting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &checkingBench{bench: &bench{execRuntime: newExecRuntime(), t: t, statuses: map[types.UID][]provider.Status{}}}
		var err error
		if b.pods, err = supervisor.Open(t.Context(), provider.Host{StateDir: t.TempDir(), Observer: b}, supervisor.Config{Name: "bench", Runtime: b}); err != nil {
			t.Fatal(err)
		}
		b.run()

		// The first release admitted such a hook.
		pod := benchPod("a")
		pod.Spec.HostPID = true
		pod.Spec.Containers[0].Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{HTTPGet: &v1.HTTPGetAction{Protocol: new(v1.HTTPProtocol("HTTP2"))}}}
		if b.pods.Check(pod) == nil {
			t.Fatal("a new pod with the hook is admitted")
		}
		settled := func() v1.ContainerStatus {
			time.Sleep(time.Minute)
			status, err := b.pods.Sync(t.Context(), pod.DeepCopy(), supervisor.NoCluster{})
			if err != nil {
				t.Fatal(err)
			}
			return status.Containers[0]
		}
		settled()
		synctest.Wait()
		b.exit("a_main_0", 1)
		if got := settled(); got.State.Running == nil || got.RestartCount != 1 {
			t.Fatalf("the container did not restart: %+v", got)
		}

		debugged := pod.DeepCopy()
		debugged.Spec.EphemeralContainers = []v1.EphemeralContainer{
			{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "plain"}},
			{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "devices", VolumeDevices: []v1.VolumeDevice{{Name: "d"}}}},
		}
		if plain, devices := b.pods.CheckEphemeral(debugged, 0), b.pods.CheckEphemeral(debugged, 1); plain != nil || devices == nil {
			t.Errorf("the ephemeral containers got %v and %v, want only the second refused", plain, devices)
		}

		b.forbidsHostPID.Store(true)
		pod.Spec.Containers[0].Image = "another"
		settled()
		if got := settled().State.Waiting; got == nil || !strings.HasSuffix(got.Message, "spec.hostPID: this node forbids it") || strings.Contains(got.Message, "protocol") {
			t.Errorf("the container waits with %+v, want only the node's refusal", got)
		}
	})
}
