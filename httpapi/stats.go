package httpapi

import (
	"net/http"

	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
)

func (k *kubelet) statsSummary(w http.ResponseWriter, r *http.Request) error {
	reader, ok := k.Provider.(provider.StatsReader)
	if !ok {
		return unsupported("stats")
	}
	q := parseQuery(r)
	brief := q.flag("only_cpu_and_memory")
	if q.err != nil {
		return q.err
	}
	summary, err := reader.Stats(r.Context())
	if err != nil {
		return err
	}
	summary.Node.NodeName = k.NodeName
	if brief {
		summary = onlyCPUAndMemory(summary)
	}
	return writeJSON(w, summary)
}

func onlyCPUAndMemory(full *stats.Summary) *stats.Summary {
	containers := func(all []stats.ContainerStats) (brief []stats.ContainerStats) {
		for _, c := range all {
			brief = append(brief, stats.ContainerStats{Name: c.Name, StartTime: c.StartTime, CPU: c.CPU, Memory: c.Memory, Swap: c.Swap})
		}
		return brief
	}
	node := full.Node
	brief := &stats.Summary{
		Node: stats.NodeStats{
			NodeName: node.NodeName, StartTime: node.StartTime, CPU: node.CPU, Memory: node.Memory, Swap: node.Swap,
			SystemContainers: containers(node.SystemContainers),
		},
		Pods: make([]stats.PodStats, 0, len(full.Pods)),
	}
	for _, pod := range full.Pods {
		brief.Pods = append(brief.Pods, stats.PodStats{
			PodRef: pod.PodRef, StartTime: pod.StartTime, CPU: pod.CPU, Memory: pod.Memory, Swap: pod.Swap,
			Containers: containers(pod.Containers),
		})
	}
	return brief
}
