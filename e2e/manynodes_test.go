package e2e

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func goroutines(n *harness.Node) int {
	n.T.Helper()
	_, metrics := askHealth(n, "/metrics")
	count, err := strconv.Atoi(regexp.MustCompile(`(?m)^go_goroutines (\d+)`).FindStringSubmatch(metrics)[1])
	expect.NoError(n.T, err)
	return count
}

func TestOneAgentServesManyMockNodes(t *testing.T) {
	t.Parallel()
	const nodes, podsEach = 3, 12
	n := harness.NewNode(t, "VKUBELET_PROVIDER=mock", fmt.Sprint("VKUBELET_NODE_COUNT=", nodes), fmt.Sprint("VKUBELET_PODS=", podsEach),
		"VKUBELET_METRICS_ADDR=127.0.0.1:0")
	n.ActAs(controlplane.Admin())
	member := func(i int) string { return fmt.Sprint(n.Name, "-", i) }
	awaitMembers := func() {
		for i := range nodes {
			named := *n.Agent
			named.Name = member(i)
			expect.Eventually(t, named.Name, func(ctx context.Context) error { return named.CheckReady(ctx, n.Admin) })
		}
	}
	on := func(node int, name string) *v1.Pod {
		pod := n.Pod(name, harness.Idle)
		pod.Spec.NodeName, pod.Spec.RestartPolicy = member(node), v1.RestartPolicyAlways
		return pod
	}
	n.Launch()
	n.AwaitLog("msg=started")
	awaitMembers()
	empty := goroutines(n)

	// Each node has room of its own, and the next node by name is another agent's.
	foreign := n.Create(on(nodes, "foreign"))
	var pods []*v1.Pod
	for i := range 2 * podsEach {
		pods = append(pods, n.Create(on(i%2, fmt.Sprint("web-", i))))
	}
	for i, pod := range pods {
		pods[i] = n.Await(pod, "be Ready", harness.Ready)
	}
	expect.Equal(t, "why a pod too many ends", n.Await(n.Create(on(0, "extra")), "end", harness.Finished).Status.Reason, "OutOfpods")
	awaitTrue(t, "idle pods to hold no goroutine", func() bool { return goroutines(n) < empty+len(pods)/2 })

	one := *n
	one.Agent = new(*n.Agent)
	one.Name = member(0)
	expect.Lacks(t, "the metrics of an address that the Nodes share", one.AwaitSamples("/metrics", fmt.Sprint("kubelet_pod_start_duration_seconds_count ", len(pods))),
		"kubelet_node_name", "kubelet_running_")
	_, own := askHealth(n, "/metrics")
	expect.Lacks(t, "the agent's own metrics", own, "\nkubelet_", "rest_client_")

	job := on(2, "job")
	job.Spec.RestartPolicy = v1.RestartPolicyNever
	job.Annotations = map[string]string{"mock.virtual-kubelet.io/run-time": "1s", "mock.virtual-kubelet.io/exit-code": "3"}
	expect.Equal(t, "the scripted end", endingOf(n.Await(n.Create(job), "end", harness.Finished)), "Error 3")

	n.Kill()
	expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(t.Context(), member(2), metav1.DeleteOptions{}))
	n.Delete(pods[0])
	n.Launch()
	awaitMembers()
	n.AwaitGone(pods[0])
	expect.Equal(t, "an adopted container", harness.StatusOf(n.Get(pods[1]), "main"), harness.StatusOf(pods[1], "main"))
	for _, version := range n.PodHistory.Of(foreign.UID) {
		expect.Equal(t, "the containers of the other agent's pod", len(version.Status.ContainerStatuses), 0)
	}
	n.DeleteWithin(foreign, 0)
}
