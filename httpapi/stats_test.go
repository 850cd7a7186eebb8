package httpapi_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

func summary() (*stats.Summary, error) {
	at := func(seconds int64) metav1.Time { return metav1.NewTime(time.Unix(seconds, 0)) }
	cpu := &stats.CPUStats{Time: at(2000), UsageCoreNanoSeconds: new(uint64(1500e6))}
	memory := &stats.MemoryStats{Time: at(2001), WorkingSetBytes: new(uint64(4096))}
	disk := &stats.FsStats{UsedBytes: new(uint64(7))}
	pod := func(uid string, start int64) stats.PodStats {
		return stats.PodStats{
			PodRef: stats.PodReference{Namespace: "default", Name: "web", UID: uid}, StartTime: at(start), CPU: cpu, Memory: memory,
			Containers: []stats.ContainerStats{{Name: "app", StartTime: at(start), CPU: cpu, Memory: memory, Logs: disk}, {Name: "unmeasured"}},
		}
	}
	return &stats.Summary{
		Node: stats.NodeStats{NodeName: "node-1", CPU: cpu, Memory: memory, Fs: disk},
		Pods: []stats.PodStats{pod("uid-1", 1000), pod("uid-0", 900)},
	}, nil
}

func TestSummary(t *testing.T) {
	shared, _ := summary()
	n := startNode(t, backend{stats: func() (*stats.Summary, error) { return shared, nil }})
	if brief := n.get("/stats/summary?only_cpu_and_memory=true", 200, `"workingSetBytes":4096`); strings.Contains(brief, "usedBytes") {
		t.Errorf("disk figures in %s", brief)
	}
	n.get("/stats/summary", 200, `"logs":{"time":null,"usedBytes":7}`)
}

func TestResourceMetrics(t *testing.T) {
	var got []string
	for line := range strings.Lines(startNode(t, backend{stats: summary}).get("/metrics/resource", 200, "")) {
		if !strings.HasPrefix(line, "#") {
			got = append(got, strings.TrimSpace(line))
		}
	}
	want := []string{
		`container_cpu_usage_seconds_total{container="app",namespace="default",pod="web"} 1.5 2000000`,
		`container_memory_working_set_bytes{container="app",namespace="default",pod="web"} 4096 2001000`,
		`container_start_time_seconds{container="app",namespace="default",pod="web"} 1000`,
		`node_cpu_usage_seconds_total 1.5 2000000`,
		`node_memory_working_set_bytes 4096 2001000`,
		`pod_cpu_usage_seconds_total{namespace="default",pod="web"} 1.5 2000000`,
		`pod_memory_working_set_bytes{namespace="default",pod="web"} 4096 2001000`,
		`resource_scrape_error 0`,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestFailedMeasurement(t *testing.T) {
	n := startNode(t, backend{stats: func() (*stats.Summary, error) { return nil, errors.New("no procfs") }})
	n.get("/stats/summary", 500, "no procfs")
	n.get("/metrics/resource", 200, "\nresource_scrape_error 1\n")
}
