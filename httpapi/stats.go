package httpapi

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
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
	} else if completer, ok := k.Provider.(provider.StatsCompleter); ok {
		completer.CompleteStats(r.Context(), summary)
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

func (k *kubelet) resourceMetrics(w http.ResponseWriter, r *http.Request) error {
	if own, ok := k.Provider.(provider.ResourceMetricsReader); ok {
		text, err := own.ResourceMetrics(r.Context())
		if err != nil {
			k.logFailure(r, err)
		} else if len(text) > 0 {
			w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
			_, _ = w.Write(text) // It fails only if the client is gone.
			return nil
		}
	}
	reader, ok := k.Provider.(provider.StatsReader)
	if !ok {
		return unsupported("stats")
	}
	summary, err := reader.Stats(r.Context())
	if err != nil {
		k.logFailure(r, err)
		summary = nil
	}
	registry := prometheus.NewRegistry()
	if err := registry.Register(resourceCollector{summary}); err != nil {
		return err
	}
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, r)
	return nil
}

// resourceCollector presents a summary, or with nil the failure to get one.
type resourceCollector struct {
	summary *stats.Summary
}

func (resourceCollector) Describe(chan<- *prometheus.Desc) {}

func (c resourceCollector) Collect(out chan<- prometheus.Metric) {
	scrapeError := prometheus.NewDesc("resource_scrape_error", "1 if the node could not be measured, else 0.", nil, nil)
	if c.summary == nil {
		out <- prometheus.MustNewConstMetric(scrapeError, prometheus.GaugeValue, 1)
		return
	}
	out <- prometheus.MustNewConstMetric(scrapeError, prometheus.GaugeValue, 0)
	newUsageMetrics("node").collect(out, c.summary.Node.CPU, c.summary.Node.Memory)

	podUsage := newUsageMetrics("pod", "namespace", "pod")
	containerLabels := []string{"namespace", "pod", "container"}
	containerUsage := newUsageMetrics("container", containerLabels...)
	startTime := prometheus.NewDesc("container_start_time_seconds", "When the container started, in Unix time.", containerLabels, nil)
	for ref, pod := range newestByName(c.summary.Pods) {
		podUsage.collect(out, pod.CPU, pod.Memory, ref.Namespace, ref.Name)
		for _, container := range pod.Containers {
			labels := []string{ref.Namespace, ref.Name, container.Name}
			containerUsage.collect(out, container.CPU, container.Memory, labels...)
			if !container.StartTime.IsZero() {
				seconds := float64(container.StartTime.UnixNano()) / float64(time.Second)
				out <- prometheus.MustNewConstMetric(startTime, prometheus.GaugeValue, seconds, labels...)
			}
		}
	}
}

// newestByName drops a pod that still runs after another took its name: series
// carry no UID, and a repeated one would fail the whole scrape.
func newestByName(pods []stats.PodStats) map[stats.PodReference]*stats.PodStats {
	newest := make(map[stats.PodReference]*stats.PodStats, len(pods))
	for i := range pods {
		pod := &pods[i]
		name := stats.PodReference{Namespace: pod.PodRef.Namespace, Name: pod.PodRef.Name}
		if other, ok := newest[name]; !ok || pod.StartTime.After(other.StartTime.Time) {
			newest[name] = pod
		}
	}
	return newest
}

type usageMetrics struct {
	cpu, memory *prometheus.Desc
}

func newUsageMetrics(level string, labels ...string) usageMetrics {
	return usageMetrics{
		cpu:    prometheus.NewDesc(level+"_cpu_usage_seconds_total", "CPU time that the "+level+" has used, in core-seconds.", labels, nil),
		memory: prometheus.NewDesc(level+"_memory_working_set_bytes", "Memory that the "+level+" has in use, in bytes.", labels, nil),
	}
}

func (m usageMetrics) collect(out chan<- prometheus.Metric, cpu *stats.CPUStats, memory *stats.MemoryStats, labels ...string) {
	if cpu != nil && cpu.UsageCoreNanoSeconds != nil {
		seconds := float64(*cpu.UsageCoreNanoSeconds) / float64(time.Second)
		out <- prometheus.NewMetricWithTimestamp(cpu.Time.Time, prometheus.MustNewConstMetric(m.cpu, prometheus.CounterValue, seconds, labels...))
	}
	if memory != nil && memory.WorkingSetBytes != nil {
		size := float64(*memory.WorkingSetBytes)
		out <- prometheus.NewMetricWithTimestamp(memory.Time.Time, prometheus.MustNewConstMetric(m.memory, prometheus.GaugeValue, size, labels...))
	}
}
