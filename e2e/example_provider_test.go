package e2e

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// The provider of docs/writing-a-provider.md gets the whole product from one call.
func TestExampleProviderIsAWholeNode(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_PROVIDER=")
	n.Binary = filepath.Join(n.Dir, "example-provider")
	build := exec.Command("go", "build", "-o", n.Binary, "./docs/example-provider")
	build.Dir = ".."
	harness.Succeed(t, build)

	expect.Equal(t, "its providers", strings.Fields(harness.Succeed(t, n.Subcommand("providers")))[0], "command")
	settings := harness.Succeed(t, n.Subcommand("config"))
	expect.Contains(t, "its settings", settings, "VKUBELET_COMMAND_PATH", "VKUBELET_NODE_NAME")
	expect.Equal(t, "another provider's setting is shown", strings.Contains(settings, "VKUBELET_OCI_RUNTIME"), false)
	n.Start()
	expect.Equal(t, "the taint's value", n.Object().Spec.Taints[0].Value, "command")
	harness.Succeed(t, n.Subcommand("doctor"))

	n.SetSecret("vault", map[string]string{"WORD": "sesame"})
	listener := harness.Listen(t)
	pod := n.Pod("server", `echo "$WORD"; note pid $$; await crash; rm "$SCRATCH/crash"; exit 3`)
	pod.Spec.AutomountServiceAccountToken = new(false)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.InitContainers = []v1.Container{n.Container("init", "note init done")}
	main := harness.MainOf(pod)
	main.EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("vault")}}}
	main.ReadinessProbe = probe(v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(harness.PortOf(listener))}}, 1)
	pod = n.Run(pod)
	expect.Equal(t, "its log", n.AwaitLogs(pod, "\n"), "sesame\n")

	privileged := n.Pod("privileged", "true")
	harness.MainOf(privileged).SecurityContext = &v1.SecurityContext{Privileged: new(true)}
	expect.Contains(t, "the refusal", n.Await(n.Create(privileged), "fail", harness.Finished).Status.Message, "spec.containers[0].securityContext.privileged")

	n.Kill()
	n.Start()
	expect.Equal(t, "the adopted container", harness.StatusOf(n.Get(pod), "main"), harness.StatusOf(pod, "main"))
	n.Release("crash")
	restarted := n.Await(pod, "restart", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	expect.Equal(t, "the earlier run", harness.Ending(harness.StatusOf(restarted, "main").LastTerminationState), "Error 3")
	expect.Equal(t, "the init container's runs", n.Notes("init", 1), []string{"done"})
	expect.NoError(t, listener.Close())
	n.Await(pod, "not be Ready", harness.NotReady)

	n.Stop()
	harness.Succeed(t, n.Subcommand("reset"))
	_, err := n.Keeper()
	expect.Equal(t, "the keeper outlived the reset", err == nil, false)
	n.DeleteWithin(pod, 0)
	n.Crash() // With its state gone, it is a new agent.
}
