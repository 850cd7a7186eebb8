package e2e

import (
	"encoding/base64"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const vaultWord = "open-sesame-4711"

func TestSecretsOffline(t *testing.T) {
	t.Parallel()
	t.Run("are not kept by default", func(t *testing.T) {
		t.Parallel()
		n := harness.StartNode(t)
		n.SetSecret("vault", map[string]string{"word": vaultWord})
		reader := n.Run(vaultReader(n, "reader"))
		n.Run(toleratingPod(n, "plain", "note plain run; "+harness.Idle))
		n.Notes("reader", 1)
		n.Notes("plain", 1)
		expectNoSecretOnDisk(n)
		expect.Equal(t, "encrypted Secrets", keptSecrets(n), 0)

		bootOffline(n)
		n.Notes("plain", 2)
		for _, part := range []string{"pod waits for the API server", "Secret " + n.Name + "/vault", "VKUBELET_OFFLINE_SECRETS=true"} {
			n.AwaitLog(part)
		}
		expect.Equal(t, "the reader's runs while offline", len(n.Notes("reader", 1)), 1)

		n.Proxy.Restore()
		n.Await(reader, "come back online", harness.Restarted)
		expect.Equal(t, "its second run", n.Notes("reader", 2)[1], vaultWord+":"+vaultWord)
	})

	t.Run("are kept encrypted with a key", func(t *testing.T) {
		t.Parallel()
		credentials := t.TempDir()
		expect.NoError(t, os.WriteFile(filepath.Join(credentials, "vkubelet.offline-key"), []byte(strings.Repeat("k", 32)), 0o600))
		n := harness.StartNode(t, "VKUBELET_OFFLINE_SECRETS=true", "CREDENTIALS_DIRECTORY="+credentials)
		n.SetSecret("vault", map[string]string{"word": vaultWord})
		first, last := n.Run(vaultReader(n, "first")), n.Run(vaultReader(n, "last"))
		n.Notes("first", 1)
		n.Notes("last", 1)

		bootOffline(n)
		for _, name := range []string{"first", "last"} {
			expect.Equal(t, "the run with no API server", n.Notes(name, 2)[1], vaultWord+":"+vaultWord)
		}
		expectNoSecretOnDisk(n)

		n.Proxy.Restore()
		n.Delete(first)
		n.AwaitGone(first)
		awaitTrue(t, "the first pod's record to go", func() bool {
			return !exists(filepath.Join(n.StateDir(), "offline", "pod-"+string(first.UID)+".json"))
		})
		expect.Equal(t, "encrypted Secrets while a pod is left", keptSecrets(n), 1)
		n.Delete(last)
		awaitTrue(t, "the Secret to go with its last pod", func() bool { return keptSecrets(n) == 0 })
	})
}

func bootOffline(n *harness.Node) {
	n.T.Helper()
	n.Proxy.Cut()
	n.CutPower()
	n.Launch()
}

func toleratingPod(n *harness.Node, name, script string) *v1.Pod {
	pod := n.Pod(name, script)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.Tolerations = []v1.Toleration{{Operator: v1.TolerationOpExists}}
	return pod
}

// vaultReader notes the Secret's word as it has it in a variable and in a volume.
func vaultReader(n *harness.Node, name string) *v1.Pod {
	pod := toleratingPod(n, name, "note "+name+` "$WORD:$(cat vault/word)"; `+harness.Idle)
	harness.Mount(pod, "vault", harness.SecretVolume("vault"))
	word := &v1.SecretKeySelector{LocalObjectReference: harness.Ref("vault"), Key: "word"}
	harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, v1.EnvVar{Name: "WORD", ValueFrom: &v1.EnvVarSource{SecretKeyRef: word}})
	return pod
}

func keptSecrets(n *harness.Node) int {
	n.T.Helper()
	files, err := filepath.Glob(filepath.Join(n.StateDir(), "offline", "secret-*"))
	expect.NoError(n.T, err)
	return len(files)
}

// expectNoSecretOnDisk looks for the word and for tokens. It does not follow the link to the folder in memory.
func expectNoSecretOnDisk(n *harness.Node) {
	n.T.Helper()
	tokenStart := base64.RawURLEncoding.EncodeToString([]byte(`{"alg"`))
	expect.NoError(n.T, filepath.WalkDir(n.StateDir(), func(path string, entry fs.DirEntry, err error) error {
		var data []byte
		if err == nil && entry.Type().IsRegular() {
			data, err = os.ReadFile(path)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil // It was a temporary file.
		}
		expect.Lacks(n.T, path, string(data), vaultWord, base64.StdEncoding.EncodeToString([]byte(vaultWord)), tokenStart)
		return err
	}))
}
