package upgrade

import (
	"fmt"
	"path/filepath"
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
		for _, runtime := range runtimes {
			t.Run(fmt.Sprintf("%.7s/%s", commit, runtime), func(t *testing.T) { restartOffline(newNode(t, runtime), commit) })
		}
	}
}

// restartOffline has today's agent restart a container whose variables only the release has read.
func restartOffline(n node, commit string) {
	t := n.T
	n.install(setup.binaries[commit])
	n.setInputs("sesame")
	n.Start()
	pod := n.pod("crasher", v1.RestartPolicyAlways, `note word "$WORD"; [ -e "$SCRATCH/crash" ] || { await crash; exit 3; }; `+idle)
	harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, v1.EnvVar{
		Name: "WORD", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: harness.Ref(inputs), Key: "key"}},
	})
	pod = n.Run(pod)
	n.Notes("word", 1)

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
	n.remove(pod)
	n.awaitNoTraces(func(string) bool { return false })
}
