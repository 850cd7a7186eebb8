package httpapi_test

import (
	"context"
	"strings"
	"testing"
	"time"

	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
)

func wantLines(t *testing.T, page, prefix string, want ...string) {
	t.Helper()
	var got []string
	for line := range strings.Lines(page) {
		if strings.HasPrefix(line, prefix) {
			got = append(got, strings.TrimSpace(line))
		}
	}
	if got, want := strings.Join(got, "\n"), strings.Join(want, "\n"); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

type storing struct {
	provider.Provider
	stored func() provider.StorageStats
}

func (s storing) StorageStats(context.Context) provider.StorageStats { return s.stored() }

func TestASharedClaimHasOneSeriesForEachKnownFigure(t *testing.T) {
	claim := stats.VolumeStats{PVCRef: &stats.PVCReference{Namespace: "ns", Name: "data"}}
	unmeasured := claim
	claim.CapacityBytes, claim.UsedBytes = new(uint64(100)), new(uint64(40))
	emptyDir := stats.VolumeStats{FsStats: claim.FsStats}
	page := startNode(t, storing{stored: func() provider.StorageStats {
		return provider.StorageStats{Volumes: []stats.VolumeStats{unmeasured, emptyDir, claim, claim}, Logs: []provider.LogStats{
			{Pod: stats.PodReference{Name: "\xff"}, Container: "app"},
			{Pod: stats.PodReference{Namespace: "ns", Name: "a", UID: "1"}, Container: "app", UsedBytes: 7},
		}}
	}}).get("/metrics", 200, "")
	wantLines(t, page, "kubelet_volume_stats_",
		`kubelet_volume_stats_capacity_bytes{namespace="ns",persistentvolumeclaim="data"} 100`,
		`kubelet_volume_stats_used_bytes{namespace="ns",persistentvolumeclaim="data"} 40`)
	wantLines(t, page, "kubelet_container_log_", `kubelet_container_log_filesystem_used_bytes{container="app",namespace="ns",pod="a",uid="1"} 7`)
}

func TestMetricsDoWithoutStats(t *testing.T) {
	for _, p := range []provider.Provider{
		backend{stats: func() (*stats.Summary, error) {
			t.Error("the backend was asked")
			return summary()
		}},
		storing{stored: func() provider.StorageStats { panic("not implemented") }},
	} {
		wantLines(t, startNode(t, p).get("/metrics", 200, ""), "kubelet_", `kubelet_node_name{node="node-1"} 1`,
			`kubelet_running_containers{container_state="exited"} 0`, `kubelet_running_containers{container_state="running"} 0`, `kubelet_running_pods 0`)
	}
}

type probing struct {
	provider.Provider
	probes []provider.ProbeStats
}

func (p probing) Probes() []provider.ProbeStats { return p.probes }

func TestPodsOfOneNameShareTheirProbesDurations(t *testing.T) {
	old := provider.ProbeStats{Pod: stats.PodReference{Namespace: "ns", Name: "web", UID: "1"}, Container: "app", Type: "Liveness"}
	old.Successful.Observe(time.Second)
	successor := old
	successor.Pod.UID, successor.Failed = "2", 3
	successor.Successful.Observe(2 * time.Second)
	page := startNode(t, probing{probes: []provider.ProbeStats{old, successor}}).get("/metrics/probes", 200, "")
	const labels = `{container="app",namespace="ns",pod="web",`
	wantLines(t, page, "prober_probe_total",
		"prober_probe_total"+labels+`pod_uid="1",probe_type="Liveness",result="successful"} 1`,
		"prober_probe_total"+labels+`pod_uid="2",probe_type="Liveness",result="failed"} 3`,
		"prober_probe_total"+labels+`pod_uid="2",probe_type="Liveness",result="successful"} 2`)
	for series, value := range map[string]string{
		`_bucket` + labels + `probe_type="Liveness",le="0.5"}`: "0",
		`_bucket` + labels + `probe_type="Liveness",le="1"}`:   "2",
		`_bucket` + labels + `probe_type="Liveness",le="2.5"}`: "3",
		`_sum` + labels + `probe_type="Liveness"}`:             "4",
	} {
		wantLines(t, page, "prober_probe_duration_seconds"+series, "prober_probe_duration_seconds"+series+" "+value)
	}
}
