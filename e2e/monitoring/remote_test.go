package monitoring

import (
	"context"
	"encoding/json"
	"fmt"
	"testing"

	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/metricsserver"
)

func TestRemoteStatsComeFromItsMetricsServerUnderHomeNames(t *testing.T) {
	cluster := startAggregatingCluster(t)
	cert, key := servingPair(t, cluster, "127.0.0.1")
	r := harness.StartRemoteIn(t, cluster, "APISERVER_CERT_LOCATION="+cert, "APISERVER_KEY_LOCATION="+key)
	metricsserver.Start(r.Worker, programs.MetricsServer)

	const held = 32 << 20
	n := r.StartHome()
	r.Worker.Run(r.Worker.Pod("theirs", harness.Idle))
	busy := n.Run(n.Pod("busy", fmt.Sprintf(`ballast=$(head -c %d /dev/zero | tr '\0' x); while :; do :; done`, held)))
	metricsserver.Top(r.Worker, "pod", "theirs")

	var summary stats.Summary
	expect.Eventually(t, "the busy pod's figures", func(context.Context) error {
		text := n.Fetch("/stats/summary")
		summary = stats.Summary{}
		expect.NoError(t, json.Unmarshal([]byte(text), &summary))
		for _, pod := range summary.Pods {
			if pod.CPU != nil && *pod.CPU.UsageNanoCores > 0 && pod.Memory != nil && *pod.Memory.WorkingSetBytes >= held {
				return nil
			}
		}
		return fmt.Errorf("the summary is %s", text)
	})
	expect.Equal(t, "the node", summary.Node.NodeName, n.Name)
	expect.Equal(t, "pods", len(summary.Pods), 1)
	expect.Equal(t, "the pod", summary.Pods[0].PodRef, stats.PodReference{Name: "busy", Namespace: n.Name, UID: string(busy.UID)})
	labels := fmt.Sprintf(`{container="main",namespace=%q,pod="busy"}`, n.Name)
	expect.Contains(t, "what a metrics-server at home would read", n.Fetch("/metrics/resource"),
		"container_cpu_usage_seconds_total"+labels, "container_memory_working_set_bytes"+labels, "\nnode_cpu_usage_seconds_total ", "\nnode_memory_working_set_bytes ")
}
