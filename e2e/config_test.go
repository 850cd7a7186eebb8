package e2e

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestConfigMistakesAreReportedTogether(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_PROVIDER=docker", "KUBELET_PORT=70000", "VKUBELET_LOG_LEVEL=loud",
		"VKUBELET_RESYNC_PERIOD=often", "VKUBELET_TAINT_EFFECT=Never", "VKUBELET_MEMORY=plenty")
	code, output := runToExit(t, n.Agent)
	equal(t, "exit code", code, 2)
	contains(t, "the output", output,
		"VKUBELET_PROVIDER", "docker", "process", "mock",
		"KUBELET_PORT", "70000", "65535",
		"VKUBELET_LOG_LEVEL", "loud", "debug",
		"VKUBELET_RESYNC_PERIOD", "often",
		"VKUBELET_TAINT_EFFECT", "Never", "NoSchedule",
		"VKUBELET_MEMORY", "plenty")
	equal(t, "the state directory exists", exists(n.StateDir()), false)
}

func TestConfigNamesALabelThatANodeMayNotSet(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_NODE_LABELS=node-role.kubernetes.io/worker=yes")
	n.launch()
	n.awaitLog("node-role.kubernetes.io/worker")
	n.Env = nil // The clean-up needs an agent that runs.
	n.kill()
}

func TestConfigWarnsOfAnUnknownVariable(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_LOG_LEVL=debug")
	contains(t, "the log", n.log(), "WARN", "VKUBELET_LOG_LEVL", "VKUBELET_LOG_LEVEL")
}

func TestConfigIgnoresSpacesAndLetterCase(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_PROVIDER= Mock\r", "VKUBELET_TAINT_EFFECT=noexecute ", "VKUBELET_PODS=\t7\r", "VKUBELET_OS=WINDOWS")
	node := n.object()
	equal(t, "pod capacity", node.Status.Capacity.Pods().Value(), 7)
	equal(t, "OS label", node.Labels[v1.LabelOSStable], "windows")
	if want := (v1.Taint{Key: providerKey, Value: "mock", Effect: v1.TaintEffectNoExecute}); !slices.Contains(node.Spec.Taints, want) {
		t.Errorf("the taints are %v, want %v", node.Spec.Taints, want)
	}
}

func TestLogLinesAreStructuredAndHoldNoSecret(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_LOG_FORMAT=json", "VKUBELET_LOG_LEVEL=trace")
	n.setSecret("secret", map[string]string{"PASSWORD": "correct-horse"})
	pod := n.pod("logged", "cat var/run/secrets/kubernetes.io/serviceaccount/token")
	mainOf(pod).EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: ref("secret")}}}
	token := n.output(pod)
	n.stop()

	aboutPod := false
	for line := range strings.Lines(n.log()) {
		var entry struct{ Msg, Node, Pod json.RawMessage }
		if err := json.Unmarshal([]byte(line), &entry); err != nil || entry.Msg == nil {
			t.Fatalf("not a slog line: %s", line)
		}
		aboutPod = aboutPod || strings.Contains(string(entry.Node), n.Name) && strings.Contains(string(entry.Pod), pod.Name)
		lacks(t, "a log line", line, "correct-horse", "Y29ycmVjdC1ob3JzZQ", token)
	}
	equal(t, "a line has node and pod attributes", aboutPod, true)
}
