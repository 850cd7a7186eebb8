package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// Stats come from the metrics API. A kubelet's own stats would need the right to
// nodes/proxy, which also allows running commands in every pod of the cluster.
const metricsGroup = "metrics.k8s.io"

// podMetrics is an item of the metrics API.
type podMetrics struct {
	Metadata   metav1.ObjectMeta `json:"metadata"`
	Timestamp  metav1.Time       `json:"timestamp"`
	Containers []struct {
		Name  string          `json:"name"`
		Usage v1.ResourceList `json:"usage"`
	} `json:"containers"`
}

// Stats implements provider.StatsReader.
func (c *cluster) Stats(ctx context.Context) (*stats.Summary, error) {
	conn, err := c.connection()
	if err != nil {
		return nil, err
	}
	ctx, cancel := remoteapi.Bind(ctx, conn.ctx, requestTimeout)
	defer cancel()
	var list struct {
		Items []podMetrics `json:"items"`
	}
	body, err := c.client.Core.RESTClient().Get().AbsPath("apis", metricsGroup, "v1beta1", "pods").
		Param("labelSelector", c.owner.Labels().String()).SetHeader("Accept", runtime.ContentTypeJSON).DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(body, &list)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read %s in the remote cluster, which needs metrics-server for stats: %w", metricsGroup, err)
	}
	return c.usageMeter.summarize(list.Items, c.activeRemotePods(), time.Now()), nil
}

// usageMeter turns the metrics API's CPU rates back into the counters that a kubelet serves.
type usageMeter struct {
	mu       sync.Mutex
	since    time.Time
	counters map[counterKey]cpuCounter
}

// counterKey identifies one run of a container. A pod's key has only the pod, and the node's is empty.
type counterKey struct {
	pod       types.UID
	container string
	run       int32
}

type cpuCounter struct {
	at    time.Time
	total uint64
}

// usageSample is a CPU rate and a working set.
type usageSample struct {
	nanoCores, bytes uint64
}

func (m *usageMeter) summarize(items []podMetrics, active []*v1.Pod, now time.Time) *stats.Summary {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.since.IsZero() {
		m.since, m.counters = now, map[counterKey]cpuCounter{}
	}
	running, uids := map[types.NamespacedName]*v1.Pod{}, map[types.UID]bool{}
	for _, remote := range active {
		running[types.NamespacedName{Namespace: remote.Namespace, Name: remote.Name}] = remote
		uids[remote.UID] = true
	}
	// A counter is kept until its pod ends, so a pod that one answer leaves out goes on from its old count.
	maps.DeleteFunc(m.counters, func(key counterKey, _ cpuCounter) bool { return key.pod != "" && !uids[key.pod] })
	measure := func(key counterKey, used usageSample, start, at time.Time) (*stats.CPUStats, *stats.MemoryStats) {
		count, known := m.counters[key]
		if !known {
			count.at = start
		}
		if at.After(count.at) {
			count = cpuCounter{at, count.total + uint64(float64(used.nanoCores)*at.Sub(count.at).Seconds())}
		}
		m.counters[key] = count
		return &stats.CPUStats{Time: metav1.NewTime(at), UsageNanoCores: &used.nanoCores, UsageCoreNanoSeconds: &count.total},
			&stats.MemoryStats{Time: metav1.NewTime(at), WorkingSetBytes: &used.bytes}
	}

	summary := &stats.Summary{Node: stats.NodeStats{StartTime: metav1.NewTime(m.since)}, Pods: []stats.PodStats{}}
	var ofNode usageSample
	for _, item := range items {
		remote := running[types.NamespacedName{Namespace: item.Metadata.Namespace, Name: item.Metadata.Name}]
		if remote == nil || remote.Status.StartTime == nil {
			continue
		}
		pod := stats.PodStats{
			PodRef:    stats.PodReference{Namespace: remote.Annotations[remoteapi.NamespaceKey], Name: remote.Annotations[remoteapi.NameKey], UID: remote.Labels[uidKey]},
			StartTime: *remote.Status.StartTime,
		}
		var ofPod usageSample
		for _, measured := range item.Containers {
			status := containerStatus(remote, measured.Name)
			if status.State.Running == nil {
				continue
			}
			used := usageSample{uint64(max(0, measured.Usage.Cpu().ScaledValue(-9))), uint64(max(0, measured.Usage.Memory().Value()))}
			container := stats.ContainerStats{Name: measured.Name, StartTime: status.State.Running.StartedAt}
			container.CPU, container.Memory = measure(counterKey{remote.UID, measured.Name, status.RestartCount}, used, container.StartTime.Time, item.Timestamp.Time)
			pod.Containers = append(pod.Containers, container)
			ofPod = usageSample{ofPod.nanoCores + used.nanoCores, ofPod.bytes + used.bytes}
		}
		pod.CPU, pod.Memory = measure(counterKey{pod: remote.UID}, ofPod, pod.StartTime.Time, item.Timestamp.Time)
		summary.Pods = append(summary.Pods, pod)
		ofNode = usageSample{ofNode.nanoCores + ofPod.nanoCores, ofNode.bytes + ofPod.bytes}
	}
	summary.Node.CPU, summary.Node.Memory = measure(counterKey{}, ofNode, m.since, now)
	return summary
}
