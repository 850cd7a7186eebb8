package httpapi

import (
	"context"
	"net/http"
	"runtime"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/version"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
)

// storageTimeout is half of the time that Prometheus gives a scrape by default.
const storageTimeout = 5 * time.Second

// metrics serves what the agent's parts have measured, and what the pods' statuses and the provider say now.
// It does not call Stats, which may ask a backend and measures much that is not served here.
func (k *kubelet) metrics() handler {
	storage := &sharedMeasurement[provider.StorageStats]{stopping: k.stopping, timeout: storageTimeout, measure: k.measureStorage}
	return func(w http.ResponseWriter, r *http.Request) error {
		stored, err := storage.await(r.Context())
		if err != nil {
			// The rest is worth a scrape.
			k.logFailure(r, err)
		}
		return serveMetrics(w, r, k.Metrics, func(out samples) {
			k.collectBuild(out)
			// A scrape does not say which of several Nodes it is for, and rules that join on the name fail if there are two.
			if !k.ManyNodes {
				out.gauge(prometheus.NewDesc("kubelet_node_name", "Always 1; the label names the Node.", []string{"node"}, nil), 1, k.NodeName)
				k.collectRunning(out)
			}
			collectClaims(out, stored.Volumes)
			collectLogs(out, stored.Logs)
		})
	}
}

func (k *kubelet) measureStorage(ctx context.Context) (provider.StorageStats, error) {
	if reader, ok := k.Provider.(provider.StorageStatsReader); ok {
		return reader.StorageStats(ctx), nil
	}
	return provider.StorageStats{}, nil
}

// collectBuild gives the version that the Node shows.
func (k *kubelet) collectBuild(out samples) {
	parsed, err := version.ParseGeneric(k.Version)
	if err != nil {
		return
	}
	out.gauge(prometheus.NewDesc("kubernetes_build_info", "Always 1; the labels give the Node's version of Kubernetes, and the agent's build.",
		[]string{"major", "minor", "git_version", "go_version", "compiler", "platform"}, nil), 1,
		strconv.Itoa(int(parsed.Major())), strconv.Itoa(int(parsed.Minor())), k.Version, runtime.Version(), runtime.Compiler, runtime.GOOS+"/"+runtime.GOARCH)
}

func (k *kubelet) collectRunning(out samples) {
	var pods, running, exited float64
	for _, pod := range k.Pods.Pods() {
		if isRunning(pod) {
			pods++
		}
		for _, status := range containerStatuses(pod) {
			switch {
			case status.State.Running != nil:
				running++
			case status.ContainerID != "":
				exited++
			}
		}
	}
	out.gauge(prometheus.NewDesc("kubelet_running_pods", "Pods that have a sandbox or a running container.", nil, nil), pods)
	containers := prometheus.NewDesc("kubelet_running_containers", "Containers, by the state of their latest run.", []string{"container_state"}, nil)
	out.gauge(containers, running, "running")
	out.gauge(containers, exited, "exited")
}

func collectClaims(out samples, volumes []stats.VolumeStats) {
	for _, figure := range []struct {
		name, help string
		of         func(*stats.VolumeStats) *uint64
	}{
		{"capacity_bytes", "Size of the claim's volume.", func(v *stats.VolumeStats) *uint64 { return v.CapacityBytes }},
		{"available_bytes", "Bytes that are free in the claim's volume.", func(v *stats.VolumeStats) *uint64 { return v.AvailableBytes }},
		{"used_bytes", "Bytes in use in the claim's volume.", func(v *stats.VolumeStats) *uint64 { return v.UsedBytes }},
		{"inodes", "Inodes of the claim's volume.", func(v *stats.VolumeStats) *uint64 { return v.Inodes }},
		{"inodes_free", "Inodes that are free in the claim's volume.", func(v *stats.VolumeStats) *uint64 { return v.InodesFree }},
		{"inodes_used", "Inodes in use in the claim's volume.", func(v *stats.VolumeStats) *uint64 { return v.InodesUsed }},
	} {
		desc := prometheus.NewDesc("kubelet_volume_stats_"+figure.name, figure.help, []string{"namespace", "persistentvolumeclaim"}, nil)
		seen := sets.New[stats.PVCReference]()
		for i := range volumes {
			if claim, value := volumes[i].PVCRef, figure.of(&volumes[i]); claim != nil && value != nil && !seen.Has(*claim) {
				seen.Insert(*claim)
				out.gauge(desc, float64(*value), claim.Namespace, claim.Name)
			}
		}
	}
}

func collectLogs(out samples, logs []provider.LogStats) {
	desc := prometheus.NewDesc("kubelet_container_log_filesystem_used_bytes", "Bytes that the container's log takes up.", []string{"uid", "namespace", "pod", "container"}, nil)
	for _, log := range logs {
		out.gauge(desc, float64(log.UsedBytes), log.Pod.UID, log.Pod.Namespace, log.Pod.Name, log.Container)
	}
}

func (k *kubelet) probeMetrics(w http.ResponseWriter, r *http.Request) error {
	return serveMetrics(w, r, nil, func(out samples) {
		if reader, ok := k.Provider.(provider.ProbeReader); ok {
			probes := reader.Probes()
			collectProbeResults(out, probes)
			collectProbeDurations(out, probes)
		}
	})
}

func collectProbeResults(out samples, probes []provider.ProbeStats) {
	desc := prometheus.NewDesc("prober_probe_total", "Tries of a container's probe, by their result.",
		[]string{"result", "probe_type", "namespace", "pod", "pod_uid", "container"}, nil)
	for _, p := range probes {
		for result, count := range map[string]uint64{"successful": p.Successful.Count, "failed": p.Failed, "unknown": p.Unknown} {
			if count > 0 {
				out.add(prometheus.NewConstMetric(desc, prometheus.CounterValue, float64(count), result, p.Type, p.Pod.Namespace, p.Pod.Name, p.Pod.UID, p.Container))
			}
		}
	}
}

func collectProbeDurations(out samples, probes []provider.ProbeStats) {
	// The series carry no UID, so a pod that still runs after another took its name shares them.
	type labels struct{ probeType, namespace, pod, container string }
	sums := make(map[labels]provider.ProbeDurations, len(probes))
	for _, p := range probes {
		key := labels{p.Type, p.Pod.Namespace, p.Pod.Name, p.Container}
		sum := sums[key]
		sum.Count += p.Successful.Count
		sum.Sum += p.Successful.Sum
		for i, count := range p.Successful.Buckets {
			sum.Buckets[i] += count
		}
		sums[key] = sum
	}
	desc := prometheus.NewDesc("prober_probe_duration_seconds", "Time that a probe's successful tries took.", []string{"probe_type", "namespace", "pod", "container"}, nil)
	for key, sum := range sums {
		if sum.Count == 0 {
			continue
		}
		buckets := make(map[float64]uint64, len(sum.Buckets))
		for i, bound := range provider.ProbeBounds() {
			buckets[bound] = sum.Buckets[i]
		}
		out.add(prometheus.NewConstHistogram(desc, sum.Count, sum.Sum.Seconds(), buckets, key.probeType, key.namespace, key.pod, key.container))
	}
}

// healthMetrics serves the checks of /healthz.
func (k *kubelet) healthMetrics(w http.ResponseWriter, r *http.Request) error {
	return serveMetrics(w, r, nil, func(out samples) {
		desc := prometheus.NewDesc("kubernetes_healthcheck", "1 if the check passes, else 0.", []string{"name", "type"}, nil)
		for _, check := range k.Health.Live {
			var passes float64
			if check.Run(r.Context()) == nil {
				passes = 1
			}
			out.gauge(desc, passes, check.Name, "healthz")
		}
	})
}

// serveMetrics serves what collect gives, and also more unless that is nil. A bad series costs the scrape no other.
func serveMetrics(w http.ResponseWriter, r *http.Request, more prometheus.Gatherer, collect collector) error {
	registry := prometheus.NewRegistry()
	if err := registry.Register(collect); err != nil {
		return err
	}
	var all prometheus.Gatherer = registry
	if more != nil {
		all = prometheus.Gatherers{more, registry}
	}
	promhttp.HandlerFor(all, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}).ServeHTTP(w, r)
	return nil
}

type collector func(samples)

func (collector) Describe(chan<- *prometheus.Desc)       {}
func (c collector) Collect(out chan<- prometheus.Metric) { c(out) }

type samples chan<- prometheus.Metric

// add leaves out a series whose labels are not UTF-8, as a provider may give.
func (s samples) add(metric prometheus.Metric, err error) {
	if err == nil {
		s <- metric
	}
}

func (s samples) gauge(desc *prometheus.Desc, value float64, labels ...string) {
	s.add(prometheus.NewConstMetric(desc, prometheus.GaugeValue, value, labels...))
}
