package e2e

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// filesHolding lists the regular files under dir that have the text in them.
func filesHolding(dir, text string) (paths []string) {
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if data, _ := os.ReadFile(path); bytes.Contains(data, []byte(text)) {
				paths = append(paths, path)
			}
		}
		return nil
	})
	return paths
}

func TestProcessKeepsSecretsInMemoryUntilAReset(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has a tmpfs")
	}
	n := harness.NewNode(t)
	if os.Geteuid() == 0 {
		session, err := os.MkdirTemp("/dev/shm", "session")
		expect.NoError(t, err)
		t.Cleanup(func() { expect.NoError(t, os.Remove(session)) })
		expect.NoError(t, os.Chown(session, dropRoot(n), -1))
		n.Env = append(n.Env, "XDG_RUNTIME_DIR="+session)
	}
	n.Start()
	n.SetSecret("secret", map[string]string{"key": "sesame"})
	pod := n.Pod("secretive", harness.Idle)
	harness.Mount(pod, "secret", harness.SecretVolume("secret"))
	harness.MainOf(pod).EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("secret")}}}
	pod = n.Run(pod)

	// The next agent finds the folder, whatever its environment says.
	n.Kill()
	n.Env = append(n.Env, "XDG_RUNTIME_DIR=")
	n.Start()
	expect.Equal(t, "what the pod has", n.Kubectl("exec", pod.Name, "--", "sh", "-c", `cat secret/key; printf " $key"`), "sesame sesame")
	memory, err := os.Readlink(filepath.Join(n.StateDir(), "memory"))
	expect.NoError(t, err)
	if os.Geteuid() == 0 {
		expect.Contains(t, "the folder in memory", memory, "/session")
	}
	expect.Equal(t, "files on disk with the Secret", filesHolding(n.StateDir(), "sesame"), nil)
	expect.Equal(t, "files in memory with the Secret", len(filesHolding(memory, "sesame")), 2)

	n.Kill()
	harness.Succeed(t, n.Subcommand("reset"))
	expect.Equal(t, "the folder in memory exists", exists(memory), false)
	n.DeleteWithin(pod, 0)
}

func TestProcessPodsShareAnAllowedHostPath(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	n.Env = append(n.Env, "VKUBELET_ALLOWED_HOST_PATHS="+n.Scratch("caches"))
	n.Start()
	build := func(name string) string {
		pod := n.Pod(name, "echo "+name+" >>cache/builds; cat cache/builds")
		harness.Mount(pod, "cache", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{
			Path: n.Scratch("caches/go"), Type: new(v1.HostPathDirectoryOrCreate),
		}})
		return n.Output(pod)
	}
	expect.Equal(t, "the first pod's output", build("first"), "first\n")
	expect.Equal(t, "the second pod's output", build("second"), "first\nsecond\n")
}
