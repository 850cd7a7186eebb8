package slurm

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"
)

// statsTimeout is well within the ten seconds that metrics-server gives a node.
const statsTimeout = 4 * time.Second

// Stats implements provider.StatsReader. A job that does not answer in time is left out. The
// Node's figures are the sums of its pods', since the login node runs none of them.
func (p *slurmProvider) Stats(ctx context.Context) (*stats.Summary, error) {
	asking, cancel := context.WithTimeout(ctx, statsTimeout)
	defer cancel()
	views := p.views()
	answers := make([][]stats.PodStats, len(views))
	unfinished := sets.New[types.UID]()
	var asked sync.WaitGroup
	for i, view := range views {
		if view.ended {
			continue
		}
		unfinished.Insert(view.pod.UID)
		if view.link != nil {
			asked.Go(func() {
				if summary, err := view.link.Stats(asking); err == nil && len(summary.Pods) > 0 {
					answers[i] = []stats.PodStats{view.adoptStats(summary.Pods[0], metav1.Now())}
				}
			})
		}
	}
	asked.Wait()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	pods := slices.Concat(answers...)
	return &stats.Summary{Node: p.usage.sum(pods, unfinished, metav1.Now()), Pods: pods}, nil
}

// adoptStats holds a job's figures to its own pod and containers, as a repeated series would fail
// the whole Node's scrape. It also stamps them anew: JSON keeps whole seconds, too few for a rate.
func (v podView) adoptStats(pod stats.PodStats, now metav1.Time) stats.PodStats {
	pod.PodRef = stats.PodReference{Namespace: v.pod.Namespace, Name: v.pod.Name, UID: string(v.pod.UID)}
	seen := sets.New[string]()
	pod.Containers = slices.DeleteFunc(pod.Containers, func(c stats.ContainerStats) bool {
		defer seen.Insert(c.Name)
		return seen.Has(c.Name) || !v.hasContainer(c.Name)
	})
	stamp := func(cpu *stats.CPUStats, memory *stats.MemoryStats) {
		if cpu != nil {
			cpu.Time = now
		}
		if memory != nil {
			memory.Time = now
		}
	}
	stamp(pod.CPU, pod.Memory)
	for _, c := range pod.Containers {
		stamp(c.CPU, c.Memory)
	}
	return pod
}

// nodeUsage keeps the Node's CPU counter, which must not fall when a pod ends. Its zero value is ready.
type nodeUsage struct {
	mu    sync.Mutex
	since metav1.Time
	total uint64
	// counted is each pod's counter when it was last added to total.
	counted map[types.UID]uint64
}

func (u *nodeUsage) sum(pods []stats.PodStats, unfinished sets.Set[types.UID], now metav1.Time) stats.NodeStats {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.counted == nil {
		u.counted = map[types.UID]uint64{}
		u.since = now
		// metrics-server drops a node with a figure of zero, which an idle one would have.
		u.total = uint64(time.Millisecond)
	}
	maps.DeleteFunc(u.counted, func(uid types.UID, _ uint64) bool { return !unfinished.Has(uid) })

	var nanoCores, workingSet uint64
	for _, pod := range pods {
		if pod.Memory != nil {
			workingSet += ptr.Deref(pod.Memory.WorkingSetBytes, 0)
		}
		if pod.CPU != nil {
			nanoCores += ptr.Deref(pod.CPU.UsageNanoCores, 0)
			u.count(pod, ptr.Deref(pod.CPU.UsageCoreNanoSeconds, 0))
		}
	}
	return stats.NodeStats{
		StartTime: u.since,
		CPU:       &stats.CPUStats{Time: now, UsageNanoCores: &nanoCores, UsageCoreNanoSeconds: new(u.total)},
		Memory:    &stats.MemoryStats{Time: now, WorkingSetBytes: new(max(workingSet, 1))},
	}
}

func (u *nodeUsage) count(pod stats.PodStats, used uint64) {
	uid := types.UID(pod.PodRef.UID)
	before, known := u.counted[uid]
	if !known && pod.StartTime.Before(&u.since) {
		// What a pod used before this agent began to count would show as a burst.
		before = used
	}
	u.total += used - min(before, used)
	u.counted[uid] = max(before, used)
}
