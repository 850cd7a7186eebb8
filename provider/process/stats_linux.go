package process

import (
	"context"
	"errors"
	"sync"

	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// The kubelet API finds these by type assertion, which a changed signature would silently fail.
var _ interface {
	provider.CgroupMetricsReader
	provider.StatsCompleter
	provider.StorageStatsReader
} = (*processProvider)(nil)

func (p *processProvider) completeFromCgroups(node *stats.NodeStats, pods []supervisor.PodSummary) {
	if tree, ok := p.limits.cgroups.(hostCgroups); ok {
		meter := tree.Meter()
		meter.CompleteNode(node)
		for _, pod := range pods {
			meter.CompletePod(pod)
		}
	}
}

// CgroupMetrics implements provider.CgroupMetricsReader. It leaves out the groups
// above the pods', whose counters start afresh whenever the node has no pod.
func (p *processProvider) CgroupMetrics(ctx context.Context) (*provider.CgroupMetrics, error) {
	tree, ok := p.limits.cgroups.(hostCgroups)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	pods, meter := p.Measured(), tree.Meter()
	metrics, err := meter.Host(ctx, pods)
	if err != nil {
		return nil, err
	}
	// A run that was started outside a cgroup has the figures of its processes.
	summarized := sync.OnceValue(func() []supervisor.PodSummary {
		summary, err := p.Stats(ctx)
		if err != nil {
			summary = &stats.Summary{}
		}
		return supervisor.Summarized(summary, pods)
	})
	for i, pod := range pods {
		if c, found := meter.Pod(pod); found {
			metrics.Cgroups = append(metrics.Cgroups, c)
		}
		for _, run := range pod.Runs {
			c, found := meter.Container(run)
			if !found {
				used := summarized()[i].StatsOf(run)
				if used == nil {
					continue
				}
				c.CPU.Nanoseconds = provider.FigureOf(used.CPU.UsageCoreNanoSeconds)
				c.Memory.Usage = provider.FigureOf(used.Memory.UsageBytes)
				c.Memory.WorkingSet = provider.FigureOf(used.Memory.WorkingSetBytes)
				c.Memory.RSS = provider.FigureOf(used.Memory.RSSBytes)
			}
			metrics.Cgroups = append(metrics.Cgroups, c)
		}
	}
	return metrics, nil
}
