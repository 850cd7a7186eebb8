package upstream

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// eachSort runs the test on a node of its own for each sort of provider.
func eachSort(t *testing.T, test func(*testing.T, *harness.Node)) {
	t.Parallel()
	for name, env := range map[string][]string{
		"notifying":             nil,
		"notifying without UID": {dropsUID},
		"polled without UID":    {polled, dropsUID},
	} {
		t.Run(name, func(t *testing.T) { test(t, startNode(t, env...)) })
	}
}

func TestNodeIsTheProviders(t *testing.T) {
	n := startNode(t)
	node := n.AwaitNode("have the notified label", func(node *v1.Node) bool { return node.Labels["example.com/idle"] == "true" })
	expect.Equal(t, "the label", node.Labels["example.com/backend"], "shell")
	expect.Equal(t, "the annotation", node.Annotations["example.com/note"], "from the provider")
	expect.Equal(t, "cpu", node.Status.Allocatable.Cpu().String(), "7")
	expect.Equal(t, "widgets", node.Status.Allocatable.Name("example.com/widget", "").String(), "2")
	for _, key := range []string{"example.com/shell", "virtual-kubelet.io/provider"} {
		if !slices.ContainsFunc(node.Spec.Taints, func(taint v1.Taint) bool { return taint.Key == key }) {
			t.Errorf("the taints are %v, without %s", node.Spec.Taints, key)
		}
	}
	n.Run(newPod(n, "pod", harness.Idle))
	n.AwaitNode("lose the withdrawn label", func(node *v1.Node) bool { return node.Labels["example.com/idle"] == "" })
}

func TestPodsLife(t *testing.T) {
	eachSort(t, func(t *testing.T, n *harness.Node) {
		invalid := newPod(n, "invalid", harness.Idle)
		harness.MainOf(invalid).Image = "invalid"
		invalid = n.Create(invalid)
		job := n.Create(newPod(n, "job", "await go; echo done; exit 3"))
		server := n.Run(newPod(n, "server", `trap 'note signalled yes; await exit; exit 0' TERM; note pid $$; idle`))
		pid := n.PID("pid")
		n.AwaitEvent(server, "ProviderCreateSuccess")
		n.Patch(server, `{"metadata": {"labels": {"a": "b"}}}`)
		n.AwaitEvent(server, "ProviderUpdateSuccess")
		n.Release("go")

		n.Delete(server)
		n.Notes("signalled", 1)
		n.AwaitEvent(server, "ProviderDeleteSuccess")
		expect.Equal(t, "the phase of a pod that is slow to stop", n.Get(server).Status.Phase, v1.PodRunning)
		n.Release("exit")
		n.AwaitGone(server)
		expect.Equal(t, "the process is alive", agent.Alive(pid), false)

		job = n.Await(job, "finish", harness.Finished)
		expect.Equal(t, "the exit code", harness.StatusOf(job, "main").State.Terminated.ExitCode, 3)
		expect.Equal(t, "the finished pod's logs", n.Logs(job), "done\n")
		expect.Equal(t, "the invalid pod's reason", n.Await(invalid, "finish", harness.Finished).Status.Reason, "ProviderFailed")
		expect.Contains(t, "the agent's log", n.AgentLog(), "creating server")
	})
}

func TestInputsNeedOnlyANodesRights(t *testing.T) {
	n := startNode(t)
	n.SetConfigMap("config", map[string]string{"COLOUR": "green"})
	n.SetSecret("files", map[string]string{"token": "hush"})
	_, err := n.Admin.CoreV1().Services(n.Name).Create(t.Context(),
		&v1.Service{ObjectMeta: harness.Named("db"), Spec: v1.ServiceSpec{Ports: []v1.ServicePort{{Port: 5432}}}}, metav1.CreateOptions{})
	expect.NoError(t, err)

	pod := newPod(n, "env", `echo "$COLOUR $LATE $DB_SERVICE_PORT $KUBERNETES_SERVICE_PORT $(cat token)"`)
	harness.MainOf(pod).EnvFrom = []v1.EnvFromSource{
		{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: harness.Ref("config")}},
		{SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("late")}},
	}
	harness.Mount(pod, "files", harness.SecretVolume("files"))
	pod = n.Await(n.Create(pod), "wait for its Secret", harness.Waiting("CreateContainerConfigError"))
	n.SetSecret("late", map[string]string{"LATE": "now"})
	expect.Equal(t, "the output", n.Logs(n.Await(pod, "finish", harness.Finished)), "green now 5432 443 hush\n")
}

func TestStreams(t *testing.T) {
	n := startNode(t)
	spec := newPod(n, "pod", `echo one; echo two; read -r line; echo "got $line"; await exit`)
	harness.MainOf(spec).Stdin = true
	pod := n.Run(spec)
	n.AwaitLogs(pod, "two")
	for flags, want := range map[string]string{
		"--tail=1":                "two\n",
		"--tail=0":                "",
		"--limit-bytes=2":         "on",
		"--timestamps --since=1m": "timestamps=true sinceSeconds=60\none\ntwo\n",
	} {
		expect.Equal(t, "logs "+flags, n.Kubectl(append([]string{"logs", "pod"}, strings.Fields(flags)...)...), want)
	}
	expect.Contains(t, "the previous logs", harness.Execute(t, n.Command("logs", "pod", "--previous")).Stderr, "previous terminated container")

	expect.Equal(t, "the exit code", harness.Execute(t, n.Command("exec", "pod", "--", "sh", "-c", "exit 5")).Code, 5)
	harness.Converse(t, n.Command("exec", "-i", "pod", "--", "sh", "-c", harness.EchoScript))
	harness.UseTerminal(t, n.Command("exec", "-it", "pod", "--", "sh", "-c", harness.TerminalScript))

	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }))
	defer web.Close()
	address := harness.Forwarded(t, n.Command("port-forward", "pod", fmt.Sprint(":", web.Listener.Addr().(*net.TCPAddr).Port)))
	response, err := http.Get("http://" + address)
	expect.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	expect.NoError(t, err)
	expect.Equal(t, "the forwarded answer", string(body), "hello")

	followed := harness.Follow(t, n.Command("logs", "pod", "--follow"))
	followed.Await(t, "two\n")
	attach := n.Command("attach", "-i", "pod")
	attach.Stdin = strings.NewReader("input\n")
	harness.Follow(t, attach).Await(t, "got input\n")
	followed.Await(t, "got input\n")
	n.Release("exit")
}

func TestStats(t *testing.T) {
	eachSort(t, func(t *testing.T, n *harness.Node) {
		pod := n.Run(newPod(n, "pod", harness.Idle))
		proxy := "/api/v1/nodes/" + n.Name + "/proxy"
		var summary stats.Summary
		expect.NoError(t, json.Unmarshal([]byte(n.Kubectl("get", "--raw", proxy+"/stats/summary")), &summary))
		expect.Equal(t, "the node", summary.Node.NodeName, n.Name)
		expect.Equal(t, "the number of pods", len(summary.Pods), 1)
		expect.Equal(t, "the pod", summary.Pods[0].PodRef, stats.PodReference{Namespace: n.Name, Name: "pod", UID: string(pod.UID)})
		expect.Equal(t, "the memory", *summary.Pods[0].Containers[0].Memory.WorkingSetBytes, 1000)

		want := `pod_cpu_usage_seconds_total{namespace="` + n.Name + `",pod="pod"} 42`
		if slices.Contains(n.Env, polled) {
			// This provider has no metrics, so they are made from its summary.
			want = `container_memory_working_set_bytes{container="main",namespace="` + n.Name + `",pod="pod"} 1000`
		}
		expect.Contains(t, "the metrics", n.Kubectl("get", "--raw", proxy+"/metrics/resource"), want)
	})
}

// replace removes the pod from the API server at once, and creates another of its name.
func replace(n *harness.Node, old *v1.Pod, script string) *v1.Pod {
	n.DeleteWithin(old, 0)
	return n.Create(newPod(n, old.Name, script))
}

// wantWaiting checks that nothing of the running pod of its name shows through the successor.
func wantWaiting(t *testing.T, n *harness.Node, successor *v1.Pod) {
	t.Helper()
	successor = n.Await(successor, "be admitted", func(pod *v1.Pod) bool { return pod.Status.StartTime != nil })
	expect.Equal(t, "the successor's phase", successor.Status.Phase, v1.PodPending)
	expect.Contains(t, "the successor's logs", harness.Execute(t, n.Command("logs", "pod")).Stderr, "waiting to start")
	expect.Lacks(t, "an exec in the successor", harness.Execute(t, n.Command("exec", "pod", "--", "echo", "reached")).Stdout, "reached")
}

const slowToStop = `trap 'note signalled yes; await exit; exit 9' TERM; echo old; note pid $$; idle`

func TestRecreatedPod(t *testing.T) {
	eachSort(t, func(t *testing.T, n *harness.Node) {
		old := n.Run(newPod(n, "pod", slowToStop))
		pid := n.PID("pid")
		n.Kill()
		successor := replace(n, old, "echo new; idle")
		n.Start()
		n.Notes("signalled", 1)
		wantWaiting(t, n, successor)
		n.Release("exit")
		successor = n.Await(successor, "be Ready", harness.Ready)
		expect.Equal(t, "the old process is alive", agent.Alive(pid), false)
		expect.Equal(t, "the logs", n.AwaitLogs(successor, "new"), "new\n")

		third := n.Await(replace(n, successor, "echo third; idle"), "be Ready", harness.Ready)
		expect.Equal(t, "the logs", n.AwaitLogs(third, "third"), "third\n")
	})
}

func TestRestartWithoutState(t *testing.T) {
	eachSort(t, func(t *testing.T, n *harness.Node) {
		kept := n.Create(newPod(n, "kept", "note starts kept; idle"))
		job := n.Create(newPod(n, "job", "note starts job; note job $$; await go; exit 4"))
		dangling := n.Create(newPod(n, "dangling", "note dangling $$; exec sleep 3600"))
		for _, pod := range []*v1.Pod{job, dangling} {
			n.Await(pod, "be Ready", harness.Ready)
		}
		before := harness.StatusOf(n.Await(kept, "be Ready", harness.Ready), "main")
		n.Crash()
		expect.NoError(t, os.RemoveAll(n.StateDir()))
		n.DeleteWithin(dangling, 0)
		n.Release("go")
		n.AwaitDeath(n.PID("job"))

		n.Start()
		n.AwaitDeath(n.PID("dangling"))
		expect.Equal(t, "the exit code", harness.StatusOf(n.Await(job, "finish", harness.Finished), "main").State.Terminated.ExitCode, 4)
		expect.Equal(t, "the adopted container", harness.StatusOf(n.Get(kept), "main"), before)
		expect.Equal(t, "the number of starts", len(n.Notes("starts", 2)), 2)
	})
}

func TestStandbyAdopts(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_PROVIDER=shell", dropsUID, "SHELL_DIR="+t.TempDir(),
		"VKUBELET_LEADER_ELECT=true", "VKUBELET_LEADER_LEASE_DURATION=8s", "VKUBELET_LEADER_RETRY_PERIOD=250ms")
	n.ActAs(controlplane.Admin())
	n.Start()
	n.Standby().Launch()
	job := n.Run(newPod(n, "job", "note starts job; await go; exit 4"))
	n.Kill()
	n.Release("go")
	expect.Equal(t, "the exit code", harness.StatusOf(n.Await(job, "finish", harness.Finished), "main").State.Terminated.ExitCode, 4)
	expect.Equal(t, "the number of starts", len(n.Notes("starts", 1)), 1)
}
