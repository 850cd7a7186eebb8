package mixin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/monitoring"
)

// figure is a query that gives one number for a node. $main, $cadvisor and $probes select that node's paths.
type figure struct {
	name, expr string
	// want is what the load should cause, or asKubelet.
	want float64
	// tolerance is a share of want. It bounds each node's distance from want, and from the other node.
	tolerance float64
}

const asKubelet = -1

func figures() []figure {
	const claim = `{$main, persistentvolumeclaim="data"}`
	const ofDisk = `container!="", device=~"/dev/loop.+", pod="writer"`
	probes := func(kind, result string) string {
		return fmt.Sprintf(`rate(prober_probe_total{$probes, pod="probed", container="main", probe_type=%q, result=%q}[30s])`, kind, result)
	}
	volumes := func(state string) string {
		return fmt.Sprintf(`sum(volume_manager_total_volumes{$main, state=%q})`, state)
	}
	return []figure{
		{"targets that are up", `sum(up{job="kubelet", node="$node"})`, 3, 0},
		{"running kubelets", `sum(kubelet_node_name{$main})`, 1, 0},
		{"running pods, by the node's name", `kubelet_running_pods{$main} * on (instance) group_left (node) kubelet_node_name{$main}`, podCount, 0},
		{"running containers", `sum(kubelet_running_containers{$main, container_state="running"})`, podCount, 0},
		{"sandboxes started", `kubelet_runtime_operations_total{$main, operation_type="run_podsandbox"}`, podCount, 0},
		{"containers started", `kubelet_runtime_operations_duration_seconds_count{$main, operation_type="start_container"}`, podCount, 0},
		// Each pod has a token. Two have the claim, and one the disk.
		{"desired volumes", volumes("desired_state_of_world"), podCount + 3, 0},
		{"actual volumes", volumes("actual_state_of_world"), podCount + 3, 0},
		{"local volumes", `sum(volume_manager_total_volumes{$main, plugin_name="kubernetes.io/local-volume"})`, 2 * 2, 0},

		{"CPU of a container", `sum(rate(container_cpu_usage_seconds_total{$cadvisor, image!="", container!="", pod="spinner"}[1m]))`, spinnerCores, 0.2},
		{"CPU of a pod's cgroup", `sum(rate(container_cpu_usage_seconds_total{$cadvisor, image="", container="", pod="spinner"}[1m]))`, spinnerCores, 0.2},
		// On a busy machine, some periods end before the spinner has had its quota.
		{"throttled share of periods", `sum(increase(container_cpu_cfs_throttled_periods_total{$cadvisor, container!="", pod="spinner"}[1m]))
			/ sum(increase(container_cpu_cfs_periods_total{$cadvisor, container!="", pod="spinner"}[1m]))`, 1, 0.4},
		{"CPU limit", `container_spec_cpu_quota{$cadvisor, container="main", pod="spinner"} / container_spec_cpu_period`, spinnerCores, 0},
		{"cores", `machine_cpu_cores{$cadvisor}`, asKubelet, 0},

		{"working set", `sum(container_memory_working_set_bytes{$cadvisor, container!="", image!="", pod="holder"})`, heldBytes, 0.1},
		{"RSS", `sum(container_memory_rss{$cadvisor, container!="", image!="", pod="holder"})`, heldBytes, 0.05},
		{"page cache", `sum(container_memory_cache{$cadvisor, container!="", image!="", pod="sharer"})`, cachedBytes, 0.15},
		{"memory limit", `container_spec_memory_limit_bytes{$cadvisor, container="main", pod="greedy"}`, 32 * mebibyte, 0},
		{"machine's memory", `machine_memory_bytes{$cadvisor}`, asKubelet, 0},

		// Headers count, and what a busy machine sends twice.
		{"bytes received", `sum(container_network_receive_bytes_total{$cadvisor, pod="transfer"})`, downloaded, 0.2},
		{"bytes sent", `sum(container_network_transmit_bytes_total{$cadvisor, pod="transfer"})`, uploaded, 0.2},
		{"bytes written", `sum(container_fs_writes_bytes_total{$cadvisor, ` + ofDisk + `})`, writtenBytes, 0.1},
		{"bytes read", `sum(container_fs_reads_bytes_total{$cadvisor, ` + ofDisk + `})`, readBytes, 0.1},

		{"claim's size", `kubelet_volume_stats_capacity_bytes` + claim, claimBytes, 0},
		{"claim's used bytes", `kubelet_volume_stats_used_bytes` + claim, claimUsed, 0},
		{"claim's free share", `kubelet_volume_stats_available_bytes` + claim + ` / kubelet_volume_stats_capacity_bytes`, 1 - 1.0*claimUsed/claimBytes, 0},
		{"claim's inodes", `kubelet_volume_stats_inodes` + claim, claimInodes, 0},
		{"claim's used inodes", `kubelet_volume_stats_inodes_used` + claim, 2, 0},
		{"claim's free inodes", `kubelet_volume_stats_inodes_free` + claim, claimInodes - 2, 0},
		{"log", `kubelet_container_log_filesystem_used_bytes{$main, pod="probed", container="main"}`, loggedBytes, 0.1},

		{"probes passed each second", probes("Liveness", "successful"), 0.5, 0.25},
		{"probes failed each second", probes("Readiness", "failed"), 0.5, 0.25},
		{"share of passed probes that are timed", `sum(prober_probe_duration_seconds_count{$probes}) / sum(prober_probe_total{$probes, result="successful"})`, 1, 0},
	}
}

// filled are panels whose figures are each node's own, and need only be there.
func filled() []string {
	queries := []string{
		`sum(rate(rest_client_requests_total{$main, code=~"2.."}[5m])) > 0`,
		`process_resident_memory_bytes{$main} > 0`,
		`rate(process_cpu_seconds_total{$main}[5m]) > 0`,
		`go_goroutines{$main} > 0`,
		`container_memory_swap{$cadvisor, image!="", pod="holder"}`,
		`sum(container_fs_reads_total{$cadvisor, container!="", pod="writer"} + container_fs_writes_total) > 0`,
	}
	for _, direction := range []string{"receive", "transmit"} {
		queries = append(queries, `container_network_`+direction+`_packets_total{$cadvisor, pod="transfer"} > 0`,
			`rate(container_network_`+direction+`_packets_dropped_total{$cadvisor, pod="transfer"}[5m])`)
	}
	for _, histogram := range []string{
		"kubelet_pod_start", "kubelet_pod_worker", "kubelet_runtime_operations", "kubelet_cgroup_manager", "storage_operation", "rest_client_request",
	} {
		queries = append(queries, `histogram_quantile(0.99, sum by (instance, le) (`+histogram+`_duration_seconds_bucket{$main})) > 0`)
	}
	return queries
}

// alerts have no reason to fire here.
func alerts() []string {
	return []string{
		`count(count by (git_version) (label_replace(kubernetes_build_info, "git_version", "$1", "git_version", "(v[0-9]+.[0-9]+).*"))) > 1`,
		`count(kubernetes_build_info) != 2`,
		`sum by (instance) (rate(kubelet_evictions[5m])) * on (instance) group_left (node) kubelet_node_name > 0`,
		`{__name__=~"kubelet_certificate_manager_.+_ttl_seconds"} < 7 * 24 * 3600`,
		`kubelet_volume_stats_available_bytes / kubelet_volume_stats_capacity_bytes < 0.15`,
		`kubelet_volume_stats_inodes_free / kubelet_volume_stats_inodes < 0.15`,
		`increase(container_cpu_cfs_throttled_periods_total{container!="", pod!="spinner"}[5m]) > 0`,
	}
}

func on(n *harness.Node, expr string) string {
	const path = `job="kubelet", node="$node", metrics_path=`
	expr = strings.NewReplacer("$main", path+`"/metrics"`, "$cadvisor", path+`"/metrics/cadvisor"`, "$probes", path+`"/metrics/probes"`).Replace(expr)
	return strings.ReplaceAll(expr, "$node", n.Name)
}

func TestQueriesAgreeWithTheKubelets(t *testing.T) {
	// The kubelet learns the names of devices when it starts.
	peer, disk := servePeer(t), mountDisk(t)
	ours, kubelet := startContainerNode(t), startKubelet(t)
	ourPods, kubeletsPods := startLoad(ours, peer, disk), startLoad(kubelet, peer, disk)
	p := startPrometheus(t, ours, kubelet)
	for i := range ourPods {
		ours.Await(ourPods[i], "run", harness.Running("main"))
		kubelet.Await(kubeletsPods[i], "run", harness.Running("main"))
	}

	// A rate is too low until its window is full.
	for _, n := range []*harness.Node{ours, kubelet} {
		p.Await(t, on(n, `container_cpu_usage_seconds_total{$cadvisor, container="main", pod="spinner"} offset 1m`))
	}

	t.Run("figures", func(t *testing.T) {
		// The kubelet measures on timers of up to a minute, so the figures take a while to settle.
		var report strings.Builder
		defer func() { t.Log("\n" + report.String()) }()
		pending := figures()
		expect.Eventually(t, "the figures to agree", func(ctx context.Context) (problems error) {
			pending = slices.DeleteFunc(pending, func(f figure) bool {
				line, err := f.compare(ctx, p, ours, kubelet)
				if err != nil {
					problems = errors.Join(problems, fmt.Errorf("%s: %w", f.name, err))
				}
				report.WriteString(line)
				return err == nil
			})
			return problems
		})
	})
	t.Run("OOM kills", func(t *testing.T) {
		// The kubelet, which reads them from the kernel's log, counts none inside these namespaces.
		p.Await(t, on(ours, `sum(container_oom_events_total{$cadvisor, container="main", pod="greedy"}) == 1`))
		p.Await(t, on(ours, `sum(container_oom_events_total{$cadvisor, container="main", pod!="greedy"}) == 0`))
	})
	t.Run("panels", func(t *testing.T) {
		for _, expr := range filled() {
			p.Await(t, on(kubelet, expr))
			p.Await(t, on(ours, expr))
		}
	})
	t.Run("alerts", func(t *testing.T) {
		for _, expr := range alerts() {
			firing, err := p.Query(t.Context(), expr)
			expect.NoError(t, err)
			expect.Equal(t, expr, firing, []monitoring.Sample{})
		}
	})
	t.Run("names, labels and buckets", func(t *testing.T) {
		// The kubelet has no series for what has yet to happen, and the Go runtime's vary with its version.
		const series = `{job="kubelet", node="$node", metrics_path=~"/metrics|/metrics/probes", __name__!~"(go|process)_.+|kubelet_evictions|.+_errors_total"}`
		expect.Equal(t, "ours alone", sets.List(shapes(t, p, on(ours, series)).Difference(shapes(t, p, on(kubelet, series)))), []string{})
	})

	t.Log("the next agent knows a claim's plugin, though it does not read the claim again")
	ours.Crash()
	ours.Start()
	ours.AwaitSamples("/metrics", `volume_manager_total_volumes\{plugin_name="kubernetes.io/local-volume",state="actual_state_of_world"\} 2`)
}

// compare returns a line for the report if the nodes agree.
func (f figure) compare(ctx context.Context, p monitoring.Prometheus, nodes ...*harness.Node) (string, error) {
	var values []float64
	for _, n := range nodes {
		samples, err := p.Query(ctx, on(n, f.expr))
		if err != nil {
			return "", err
		}
		if len(samples) != 1 {
			return "", fmt.Errorf("%s has %d series: %v", n.Name, len(samples), samples)
		}
		values = append(values, samples[0].Value)
	}
	ours, kubelets, want := values[0], values[1], f.want
	if want == asKubelet {
		want = kubelets
	}
	text := fmt.Sprintf("ours %.6g, the kubelet's %.6g, expected %.6g ± %.0f%%", ours, kubelets, want, 100*f.tolerance)
	near := func(a, b float64) bool { return math.Abs(a-b) <= f.tolerance*want }
	if !near(ours, want) || !near(kubelets, want) || !near(ours, kubelets) {
		return "", errors.New(text)
	}
	return fmt.Sprintf("%-40s %s\n", f.name, text), nil
}

// shapes gives each series' name, the names of its labels, and its bucket.
func shapes(t *testing.T, p monitoring.Prometheus, selector string) sets.Set[string] {
	t.Helper()
	samples, err := p.Query(t.Context(), selector)
	expect.NoError(t, err)
	found := sets.New[string]()
	for _, s := range samples {
		// Nobody built the agent from Kubernetes' repository.
		maps.DeleteFunc(s.Labels, func(name, _ string) bool {
			return name == "git_commit" || name == "git_tree_state" || name == "build_date"
		})
		found.Insert(fmt.Sprint(s.Labels["__name__"], slices.Sorted(maps.Keys(s.Labels)), s.Labels["le"]))
	}
	expect.Equal(t, "there are series", len(found) > 0, true)
	return found
}
