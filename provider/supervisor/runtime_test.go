package supervisor_test

import (
	"context"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func TestRuntimeThatKeepsNothingMeetsTheContract(t *testing.T) {
	providertest.Run(t, func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		return supervisor.Open(ctx, host, supervisor.Config{Name: "exec", Runtime: newExecRuntime()})
	}, providertest.Options{Runs: true, NeverAdopts: true})
}

func TestSandboxFolderNeedNotExist(t *testing.T) {
	if uids, err := supervisor.ListSandboxes(filepath.Join(t.TempDir(), "absent")); err != nil || len(uids) > 0 {
		t.Errorf("got %v and error %v", uids, err)
	}
}

type withoutStart struct{ *execRuntime }

func (withoutStart) CreateContainer(context.Context, supervisor.Request) (supervisor.Launch, error) {
	return supervisor.Launch{}, nil
}

type withoutSandbox struct {
	*execRuntime
	dir string
}

func (r withoutSandbox) PrepareVolume(context.Context, *v1.Pod, *v1.Volume, provider.Inputs) (supervisor.FileTarget, error) {
	return supervisor.FileTarget{Dir: r.dir}, nil
}

func TestMistakeOfARuntimeIsShownOnThePod(t *testing.T) {
	for want, runtime := range map[string]supervisor.Runtime{
		"a Launch with no Start":           withoutStart{newExecRuntime()},
		"a VolumePreparer and a Sandboxer": withoutSandbox{newExecRuntime(), t.TempDir()},
	} {
		agent := providertest.NewAgent(t, func(ctx context.Context, host provider.Host) (provider.Provider, error) {
			return supervisor.Open(ctx, host, supervisor.Config{Name: "exec", Runtime: runtime})
		})
		spec := providertest.NewPod("pod", v1.RestartPolicyNever, providertest.Shell("main", "none", "true"))
		if _, ok := runtime.(supervisor.VolumePreparer); ok {
			spec.Spec.Volumes = []v1.Volume{{Name: "token", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "token"}}}}
			spec.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "token", MountPath: "/token"}}
		}
		agent.Add(spec).Await("waiting for "+want, func(status provider.Status) bool {
			return slices.ContainsFunc(status.Containers, func(c v1.ContainerStatus) bool {
				return c.State.Waiting != nil && strings.Contains(c.State.Waiting.Message, want)
			})
		})
	}
}

type withBriefWatch struct{ *execRuntime }

func (withBriefWatch) Watch(context.Context, func(string)) error { return nil }

func TestWatchThatReturnsEarlyIsAnError(t *testing.T) {
	pods, err := supervisor.Open(t.Context(), provider.Host{StateDir: t.TempDir()}, supervisor.Config{Name: "exec", Runtime: withBriefWatch{newExecRuntime()}})
	if err != nil {
		t.Fatal(err)
	}
	if err := pods.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "Watch returned") {
		t.Errorf("Run returned %v", err)
	}
}

func TestNameThatWouldBreakARunsIDIsRefused(t *testing.T) {
	pods, err := supervisor.Open(t.Context(), provider.Host{StateDir: t.TempDir()}, supervisor.Config{Name: "exec", Runtime: newExecRuntime()})
	if err != nil {
		t.Fatal(err)
	}
	for uid, container := range map[types.UID]string{"": "main", "job_1": "main", "..": "main", "a/b": "main", "job": "step_1"} {
		pod := providertest.NewPod("pod", v1.RestartPolicyNever, providertest.Shell(container, "none", "true"))
		pod.UID = uid
		if _, err := pods.Sync(t.Context(), pod, supervisor.NoCluster{}); err == nil || !strings.Contains(err.Error(), "use letters") {
			t.Errorf("UID %q and container %q: got %v", uid, container, err)
		}
	}
}
