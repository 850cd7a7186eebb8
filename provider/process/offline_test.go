package process_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

// These tests reopen the provider and then call no Sync, as when the API server is away.

// countingPod logs the number of each run, a variable and a file of a Secret.
func countingPod(name string) *v1.Pod {
	spec := shellPod(name, `echo >>data/runs; echo "run $(wc -l <data/runs | tr -d ' ') $WORD $(cat keys/key)"; exec sleep 600`)
	spec.Spec.RestartPolicy = v1.RestartPolicyAlways
	mount(spec, emptyDir(), v1.VolumeMount{Name: "data", MountPath: "/data"})
	mount(spec, secret(), v1.VolumeMount{Name: "keys", MountPath: "/keys"})
	spec.Spec.Containers[0].LivenessProbe = &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"test", "!", "-e", "sick"}}},
		PeriodSeconds: 1, FailureThreshold: 1, TimeoutSeconds: 30,
	}
	return spec
}

// secretInputs gives each container a variable that is not in its spec.
type secretInputs struct{ provider.Inputs }

func (in secretInputs) Env(ctx context.Context, c *v1.Container, facts provider.EnvFacts) (provider.Env, error) {
	env, err := in.Inputs.Env(ctx, c, facts)
	env.Vars = append(env.Vars, provider.EnvVar{Name: "WORD", Value: "sesame"})
	return env, err
}

func startCounting(t *testing.T, agent *providertest.Agent, spec *v1.Pod) *providertest.Pod {
	t.Helper()
	pod := agent.Add(spec)
	pod.Inputs.SetFiles("keys", provider.File{Path: "key", Data: []byte("file"), Mode: 0o444})
	eventually(t, "readiness", func() bool {
		status, err := agent.Provider.Sync(t.Context(), pod.Spec.DeepCopy(), secretInputs{pod.Inputs})
		return err == nil && status.Containers[0].Ready
	})
	pod.AwaitLog("main", "run 1 sesame file")
	return pod
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	if wait.PollUntilContextTimeout(t.Context(), 20*time.Millisecond, time.Minute, true,
		func(context.Context) (bool, error) { return done(), nil }) != nil {
		t.Fatalf("timed out waiting for %s", what)
	}
}

func hasExited(t *testing.T, agent *providertest.Agent, pod *providertest.Pod) func() bool {
	return func() bool {
		err := agent.Provider.(provider.Executor).Exec(t.Context(), pod.Ref("main"), []string{"true"}, provider.Streams{})
		return errors.Is(err, provider.ErrNotRunning)
	}
}

func TestWithNoSyncProbesRestartAContainerAsItLastRan(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	pod := startCounting(t, agent, countingPod("probed"))
	spec := countingPod("late")
	spec.Spec.ActiveDeadlineSeconds = new(int64(60))
	spec.Status.StartTime = &metav1.Time{Time: time.Now().Add(-time.Hour)}
	late := startCounting(t, agent, spec)
	spec = countingPod("timely")
	spec.Spec.ActiveDeadlineSeconds = new(int64(3600))
	spec.Status.StartTime = new(metav1.Now())
	timely := startCounting(t, agent, spec)

	agent.Reopen()
	execIn(t, agent, late, "touch sick")
	eventually(t, "the failed probe to stop the container", hasExited(t, agent, late))
	for _, pod := range []*providertest.Pod{pod, timely} {
		execIn(t, agent, pod, "touch sick")
	}
	pod.AwaitLog("main", "run 2 sesame file")
	timely.AwaitLog("main", "run 2 sesame file")
	if !hasExited(t, agent, late)() {
		t.Error("a pod was restarted past its activeDeadlineSeconds")
	}
	if status := pod.Sync().Containers[0]; status.RestartCount != 1 || status.LastTerminationState.Terminated.ExitCode != 143 {
		t.Errorf("the first Sync reports %v", status)
	}

	if filepath.Dir(memoryOf(t, agent)) == agent.Host.StateDir {
		t.Skip("this host has no tmpfs")
	}
	check(t, filepath.WalkDir(agent.Host.StateDir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && filepath.Ext(path) != ".log" {
			if content, _ := os.ReadFile(path); strings.Contains(string(content), "sesame") {
				t.Errorf("%s holds the variable", path)
			}
		}
		return nil
	}))
}

func TestWithNoSyncALostEnvironmentMakesAContainerWait(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	pod := startCounting(t, agent, countingPod("lost"))
	agent.Reopen()
	execIn(t, agent, pod, "touch sick")
	last := filepath.Join(memoryOf(t, agent), string(pod.Spec.UID), "tasks", "main.last")
	// A folder in its place keeps the environment from being saved.
	check(t, os.MkdirAll(filepath.Join(last, "obstacle"), 0o700))
	eventually(t, "the reason", func() bool {
		events := agent.Events()
		return strings.Contains(events[len(events)-1].Message, "waiting for the API server: the environment of the last run is lost")
	})
	pod.AwaitReady()
	pod.AwaitLog("main", "run 2  file")
}

func TestWithNoSyncPodsAreStoppedEvictedAndSuspended(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	deaf := agent.Start(shellPod("deaf", "trap '' TERM; echo set; sleep 600 & wait"))
	spec := shellPod("greedy", "exec sleep 600")
	mount(spec, v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("64Ki"))}}, v1.VolumeMount{Name: "data", MountPath: "/data"})
	greedy, server := agent.Start(spec), startCounting(t, agent, countingPod("server"))
	greedy.AwaitReady()
	deaf.AwaitReady()
	deaf.AwaitLog("main", "set")
	execIn(t, agent, greedy, "head -c 1000000 /dev/zero >data/file")
	deaf.Stop(2 * time.Second)

	agent.Reopen()
	eventually(t, "the end of the grace period", hasExited(t, agent, deaf))
	eventually(t, "the eviction", hasExited(t, agent, greedy))
	check(t, agent.Provider.(provider.Suspender).Suspend(t.Context(), time.Now().Add(time.Minute)))
	if !hasExited(t, agent, server)() {
		t.Error("a container runs after Suspend")
	}
	if status := greedy.Sync(); status.Phase != v1.PodFailed || status.Reason != provider.ReasonEvicted {
		t.Errorf("the first Sync reports %+v", status)
	}
	if status := deaf.Sync(); status.Phase != v1.PodFailed || status.Containers[0].State.Terminated.ExitCode != 137 {
		t.Errorf("the first Stop reports %+v", status)
	}
}
