package e2e

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestConfigMistakesAreReportedTogether(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_PROVIDER=docker", "KUBELET_PORT=70000", "VKUBELET_LOG_LEVEL=loud",
		"VKUBELET_RESYNC_PERIOD=often", "VKUBELET_TAINT_EFFECT=Never", "VKUBELET_MEMORY=plenty")
	n.RefusesToStart(2,
		"VKUBELET_PROVIDER", "docker", "process", "mock",
		"KUBELET_PORT", "70000", "65535",
		"VKUBELET_LOG_LEVEL", "loud", "debug",
		"VKUBELET_RESYNC_PERIOD", "often",
		"VKUBELET_TAINT_EFFECT", "Never", "NoSchedule",
		"VKUBELET_MEMORY", "plenty")
	expect.Equal(t, "the state directory exists", exists(n.StateDir()), false)
}

func TestConfigNamesALabelThatANodeMayNotSet(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_NODE_LABELS=node-role.kubernetes.io/worker=yes")
	n.Launch()
	n.AwaitLog("node-role.kubernetes.io/worker")
	n.Env = nil // The clean-up needs an agent that runs.
	n.Kill()
}

func TestConfigWarnsOfAnUnknownVariable(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_LOG_LEVL=debug")
	expect.Contains(t, "the log", n.AgentLog(), "WARN", "VKUBELET_LOG_LEVL", "VKUBELET_LOG_LEVEL")
}

func TestConfigIgnoresSpacesAndLetterCase(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_PROVIDER= Mock\r", "VKUBELET_TAINT_EFFECT=noexecute ", "VKUBELET_PODS=\t7\r", "VKUBELET_OS=WINDOWS")
	node := n.Object()
	expect.Equal(t, "pod capacity", node.Status.Capacity.Pods().Value(), 7)
	expect.Equal(t, "OS label", node.Labels[v1.LabelOSStable], "windows")
	if want := (v1.Taint{Key: providerKey, Value: "mock", Effect: v1.TaintEffectNoExecute}); !slices.Contains(node.Spec.Taints, want) {
		t.Errorf("the taints are %v, want %v", node.Spec.Taints, want)
	}
}

func TestLogLinesAreStructuredAndHoldNoSecret(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_LOG_FORMAT=json", "VKUBELET_LOG_LEVEL=trace")
	n.SetSecret("secret", map[string]string{"PASSWORD": "correct-horse"})
	pod := n.Pod("logged", "cat var/run/secrets/kubernetes.io/serviceaccount/token")
	harness.MainOf(pod).EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("secret")}}}
	token := n.Output(pod)
	n.Stop()

	aboutPod := false
	for line := range strings.Lines(n.AgentLog()) {
		var entry struct{ Msg, Node, Pod json.RawMessage }
		if err := json.Unmarshal([]byte(line), &entry); err != nil || entry.Msg == nil {
			t.Fatalf("not a slog line: %s", line)
		}
		aboutPod = aboutPod || strings.Contains(string(entry.Node), n.Name) && strings.Contains(string(entry.Pod), pod.Name)
		expect.Lacks(t, "a log line", line, "correct-horse", "Y29ycmVjdC1ob3JzZQ", token)
	}
	expect.Equal(t, "a line has node and pod attributes", aboutPod, true)
}
