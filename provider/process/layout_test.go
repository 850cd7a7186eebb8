package process_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func memoryOf(t *testing.T, agent *providertest.Agent) string {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has a tmpfs")
	}
	dir, err := os.Readlink(filepath.Join(agent.Host.StateDir, "memory"))
	check(t, err)
	return dir
}

func execIn(t *testing.T, agent *providertest.Agent, pod *providertest.Pod, script string) string {
	t.Helper()
	var out bytes.Buffer
	check(t, agent.Provider.(provider.Executor).Exec(t.Context(), pod.Ref("main"), []string{"sh", "-c", script}, provider.Streams{Stdout: &out}))
	return out.String()
}

func TestVolumesWithSecretsAreInMemoryAndGoWithThePod(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	spec := shellPod("secretive", "exec sleep 600")
	mount(spec, secret(), v1.VolumeMount{Name: "secret", MountPath: "/secret"})
	mount(spec, v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
		{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "key"}},
	}}}, v1.VolumeMount{Name: "token", MountPath: "/token"})
	pod := agent.Add(spec)
	for _, name := range []string{"secret", "token"} {
		pod.Inputs.SetFiles(name, provider.File{Path: "key", Data: []byte("sesame\n"), Mode: 0o400})
	}
	pod.AwaitReady()
	memory := memoryOf(t, agent)
	agent.Reopen()
	pod.AwaitReady()
	if got := execIn(t, agent, pod, "cat secret/key token/key; stat -f -c %T secret/key token/key"); got != "sesame\nsesame\ntmpfs\ntmpfs\n" {
		t.Errorf("got %q", got)
	}
	pod.Stop(0)
	pod.AwaitFinished()
	if _, err := os.Lstat(memory); !os.IsNotExist(err) {
		t.Errorf("%s is left: %v", memory, err)
	}
}

func TestPathsAreShortAndRealWhateverTheNames(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	state, err := filepath.EvalSymlinks(agent.Host.StateDir)
	check(t, err)
	agent.Host.StateDir = filepath.Join(t.TempDir(), "a-long-way-to-the-state-directory")
	check(t, os.Symlink(state, agent.Host.StateDir))
	agent.Close()
	agent.Reopen()

	long := strings.Repeat("n", 63)
	spec := shellPod("long", `echo "$HOME"; pwd -P; readlink run; cd -P run && pwd -P`)
	mount(spec, emptyDir(), v1.VolumeMount{Name: long, MountPath: "/run"})
	spec.Spec.Containers[0].Name = long
	pod := agent.Start(spec)
	pod.AwaitFinished()
	text, err := pod.Logs(long, provider.LogOptions{})
	check(t, err)
	var home, realHome, volume, realVolume string
	if _, err := fmt.Sscan(text, &home, &realHome, &volume, &realVolume); err != nil || home != realHome || volume != realVolume {
		t.Fatalf("got %q", text)
	}
	// A socket's path has 103 bytes on macOS.
	room := 103 - len("/home/gitlab-runner/.local/state/vkubelet") - len("/var/run/postgresql/.s.PGSQL.5432")
	if max(len(home), len(volume))-len(state) > room {
		t.Errorf("%s or %s adds more than %d bytes to the state directory", home, volume, room)
	}
}

func TestArgsWithNoCommandAreRefused(t *testing.T) {
	t.Parallel()
	spec := shellPod("entrypoint", "")
	spec.Spec.Containers[0].Command, spec.Spec.Containers[0].Args = nil, []string{"true"}
	if err := providertest.NewAgent(t, open(false)).Provider.Check(spec); err == nil || !strings.Contains(err.Error(), "spec.containers[0].command: ") {
		t.Errorf("got %v", err)
	}
}
