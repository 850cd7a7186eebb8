package contract

import (
	"context"
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

// The provider is reopened and then gets no Sync, as when the API server is away.
func TestPodsAreSupervisedWithNoSync(t *testing.T) {
	busybox, err := images.PushBusybox(registry.Config{})
	expect.NoError(t, err)
	agent := providertest.NewAgent(t, withLastingState((&container.Settings{
		LogDir: "/var/log/pods", Network: network.Options{Bridge: true, BinDirs: []string{os.Getenv("CNI_PATH")}},
	}).Open))
	exec := func(pod *providertest.Pod, name, script string) error {
		return agent.Provider.(provider.Executor).Exec(t.Context(), pod.Ref(name), []string{"sh", "-c", script}, provider.Streams{})
	}

	counting := func(name string) v1.Container {
		c := providertest.Shell(name, busybox, `trap exit TERM; echo >>/data/runs; echo "run $(wc -l </data/runs) $WORD $(cat /key)"; sleep 600 & wait`)
		c.ImagePullPolicy = v1.PullAlways
		c.Env = []v1.EnvVar{{Name: "WORD", Value: "of-" + name}}
		c.VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data", SubPath: name}, {Name: "keys", MountPath: "/key", SubPath: "key"}}
		c.LivenessProbe = &v1.Probe{
			ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", "test ! -e /sick"}}},
			PeriodSeconds: 1, FailureThreshold: 1, TimeoutSeconds: 30,
		}
		return c
	}
	start := func(name string) *providertest.Pod {
		spec := providertest.NewPod(name, v1.RestartPolicyAlways, counting("main"))
		spec.Spec.InitContainers = []v1.Container{counting("side")}
		spec.Spec.InitContainers[0].RestartPolicy = new(v1.ContainerRestartPolicyAlways)
		spec.Spec.Volumes = []v1.Volume{
			{Name: "data", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}}},
			{Name: "keys", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "keys"}}},
		}
		pod := agent.Add(spec)
		pod.Inputs.SetFiles("keys", provider.File{Path: "key", Data: []byte("file"), Mode: 0o444})
		pod.AwaitReady()
		pod.AwaitLog("main", "run 1 of-main file")
		return pod
	}
	server, greedy := start("server"), start("greedy")
	ips := server.Status.PodIPs

	agent.SetPodCIDRs()
	agent.Reopen()
	eventsBefore := len(agent.Events())
	expect.NoError(t, exec(greedy, "main", "head -c 2000000 /dev/zero >/data/file"))
	for _, name := range []string{"side", "main"} {
		expect.NoError(t, exec(server, name, ": >/sick"))
	}
	server.AwaitLog("side", "run 2 of-side file")
	server.AwaitLog("main", "run 2 of-main file")
	if slices.ContainsFunc(agent.Events()[eventsBefore:], func(e provider.Event) bool { return e.Reason == "Pulling" }) {
		t.Error("an image was pulled with no pull secrets to be had")
	}
	expect.NoError(t, wait.PollUntilContextTimeout(t.Context(), 100*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
		return errors.Is(exec(greedy, "side", "true"), provider.ErrNotRunning), nil
	}))

	status := server.Sync()
	expect.Equal(t, "addresses", status.PodIPs, ips)
	expect.Equal(t, "restarts", []int32{status.InitContainers[0].RestartCount, status.Containers[0].RestartCount}, []int32{1, 1})
	expect.Equal(t, "reason", greedy.AwaitFinished().Reason, provider.ReasonEvicted)
}
