package container

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestFailedStartsQuoteNoSecret(t *testing.T) {
	t.Parallel()
	for _, runtime := range []string{"crun", "runc", "process"} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			var n node
			var podOf func(name string) *v1.Pod
			if runtime == "process" {
				n = node{Node: harness.NewNode(t)}
				podOf = func(name string) *v1.Pod { return n.Pod(name, "true") }
			} else {
				n = newNode(t, "VKUBELET_OCI_RUNTIME="+runtime)
				podOf = func(string) *v1.Pod { return n.pod("true") }
			}
			n.Start()
			const canary = "CANARY"
			n.SetSecret("login", map[string]string{"short": "a\"" + canary, "long": canary + strings.Repeat("x", 300)})
			withSecret := func(key string) *v1.Pod {
				pod := podOf(key)
				harness.MainOf(pod).Env = []v1.EnvVar{
					{Name: "KEY", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: harness.Ref("login"), Key: key}}},
					{Name: "DERIVED", Value: "-$(KEY)"},
				}
				return pod
			}
			command, subPath := withSecret("short"), withSecret("long")
			harness.MainOf(command).Command = []string{"psql --password $(DERIVED)"}
			harness.MainOf(command).TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
			harness.Mount(subPath, "data", emptyDir())
			lastMount(subPath).SubPathExpr = "$(KEY)"
			command, subPath = n.Create(command), n.Create(subPath)

			expect.Equal(t, "the ending", harness.Ending(harness.StatusOf(n.Await(command, "fail", harness.Finished), "main").State), "StartError 128")
			expect.Contains(t, "the subPath's error", n.waits(subPath, "CreateContainerConfigError"), "file name too long", "withheld")
			for _, pod := range []*v1.Pod{command, subPath} {
				expect.Lacks(t, "an event", n.AwaitEvent(pod, "Failed").Message, canary)
				expect.Lacks(t, "a status", fmt.Sprint(n.PodHistory.Of(pod.UID)), canary)
			}
			expect.Lacks(t, "the logs", n.AgentLog()+n.Logs(command), canary)
			for _, records := range []string{"pods", "keeper"} {
				expect.NoError(t, filepath.WalkDir(filepath.Join(n.StateDir(), records), func(path string, entry fs.DirEntry, err error) error {
					if err == nil && entry.Type().IsRegular() {
						content, _ := os.ReadFile(path) // A draft may have been renamed.
						expect.Lacks(t, path, string(content), canary)
					}
					return err
				}))
			}
		})
	}
}
