package upgrade

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

func TestUpgradeWhileTheAPIServerIsAway(t *testing.T) {
	runtimes := []string{hostProcesses}
	if ownMachine() {
		runtimes = append(runtimes, "crun")
	}
	for _, commit := range tools.Releases() {
		t.Run(commit[:7], func(t *testing.T) {
			for _, runtime := range runtimes {
				// The providers wait out their outages together. One provider's nodes take turns, as a machine has one bridge.
				t.Run(runtime, func(t *testing.T) {
					t.Parallel()
					t.Run("running", func(t *testing.T) { restartOffline(newNode(t, runtime), commit) })
					t.Run("power cut", func(t *testing.T) { bootReleasedState(newNode(t, runtime), commit) })
				})
			}
		})
	}
}

// restartOffline has today's agent restart a container whose variables only the release has read.
// Once it has seen the API server, it also brings the release's pods back after a power cut.
func restartOffline(n node, commit string) {
	t := n.T
	n.install(setup.binaries[commit])
	n.setInputs("sesame")
	n.Start()
	pod := n.pod("crasher", v1.RestartPolicyAlways, `note word "$WORD"; [ -e "$SCRATCH/crash" ] || { await crash; exit 3; }; `+idle)
	harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, v1.EnvVar{
		Name: "WORD", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: harness.Ref(inputs), Key: "key"}},
	})
	stayer := n.Create(n.stayer())
	pod = n.Run(pod)
	stayer = n.Await(stayer, "be Ready", harness.Ready)
	n.Notes("word", 1)
	n.Notes("config", 1)

	n.Stop()
	n.install(n.today)
	n.Proxy.Cut()
	n.Launch()
	n.Release("crash")
	expect.Equal(t, "the variable of each run", n.Notes("word", 2), []string{"sesame", "sesame"})
	onDisk, err := filepath.Glob(filepath.Join(n.StateDir(), "sandboxes", "*", "tasks", "*.last"))
	expect.NoError(t, err)
	expect.Equal(t, "the ended run's variables on disk", onDisk, nil)

	n.Proxy.Restore()
	n.checkRestart(pod, "Error 3")
	n.checkUndisturbed(stayer)
	expect.Eventually(t, "doctor to promise the pod's return", func(context.Context) error {
		if report := harness.Execute(t, n.Subcommand("doctor")).Stdout; !strings.Contains(report, "1 of 2 pods would come back") {
			return errors.New(report)
		}
		return nil
	})

	n.Proxy.Cut()
	n.CutPower()
	n.Launch()
	expect.Equal(t, "the ConfigMap and the emptyDir of each run", n.Notes("config", 2), []string{"sesame:1", "sesame:2"})
	if n.containers {
		n.Notes("serving", 2)
		n.answers(stayer.Status.PodIP)
	}
	expect.Equal(t, "the runs of a pod that does not tolerate the outage", len(n.Notes("word", 2)), 2)

	n.Proxy.Restore()
	n.Notes("word", 3)
	n.checkOneRestart(stayer)
	n.remove(pod, stayer)
	n.awaitNoTraces(func(string) bool { return false })
}

// bootReleasedState has today's agent boot offline on what only the release has written, which has no last known pods.
func bootReleasedState(n node, commit string) {
	t := n.T
	n.install(setup.binaries[commit])
	n.setInputs("sesame")
	n.Start()
	once := n.pod("once", v1.RestartPolicyNever, idle)
	once.Spec.Tolerations = stayWhileUnreachable()
	once = n.Create(once)
	stayer := n.Run(n.stayer())
	once = n.Await(once, "be Ready", harness.Ready)
	n.Notes("config", 1)
	n.Notes("once-main", 1)

	n.Proxy.Cut()
	n.CutPower()
	n.install(n.today)
	n.Env = append(n.Env, "VKUBELET_OFFLINE_PODS=all")
	n.Launch()
	n.AwaitLog("resumedPods=0")
	expect.Contains(t, "the agent's log", n.AgentLog(),
		fmt.Sprintf(`pod=%s/stayer uid=%s reason="it needs its own record`, n.Name, stayer.UID), "when it next reaches the API server")
	expect.Equal(t, "the starts of the pod that waits", len(n.Notes("stayer-main", 1)), 1)

	n.Proxy.Restore()
	n.checkOneRestart(stayer)
	expect.Equal(t, "the ConfigMap and the emptyDir of each run", n.Notes("config", 2), []string{"sesame:1", "sesame:2"})
	n.checkEnd(once, "ContainerStatusUnknown 137")
	n.remove(once, stayer)
	n.awaitNoTraces(func(string) bool { return false })
}

func stayWhileUnreachable() []v1.Toleration {
	return []v1.Toleration{{Key: v1.TaintNodeUnreachable, Operator: v1.TolerationOpExists}}
}

// stayer may come back offline. Each run notes its ConfigMap's value, and its number as counted in an emptyDir.
func (n node) stayer() *v1.Pod {
	script := `echo >>kept/runs; note config "$(cat config/key):$(grep -c '' kept/runs)"; ` + idle
	if n.containers {
		script = "echo served >/tmp/index.html; httpd -h /tmp; note serving yes; " + script
	}
	pod := n.pod("stayer", v1.RestartPolicyAlways, script)
	pod.Spec.Tolerations = stayWhileUnreachable()
	harness.Mount(pod, "config", harness.ConfigMapVolume(inputs))
	harness.Mount(pod, "kept", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	return pod
}

// checkOneRestart expects the power cut to be the only thing that has restarted the pod.
func (n node) checkOneRestart(pod *v1.Pod) {
	n.T.Helper()
	again := n.Await(pod, "run again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	expect.Equal(n.T, "the restarts of "+pod.Name, harness.StatusOf(again, "main").RestartCount, 1)
	expect.Equal(n.T, "the starts of "+pod.Name, len(n.Notes(pod.Name+"-main", 2)), 2)
	expect.Equal(n.T, "the address of "+pod.Name, again.Status.PodIP, pod.Status.PodIP)
}
