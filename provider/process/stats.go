package process

import (
	"context"

	v1 "k8s.io/api/core/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

// CompleteStats implements provider.StatsCompleter. Pods have no traffic of their own to measure.
func (p *processProvider) CompleteStats(ctx context.Context, summary *stats.Summary) {
	hostinfo.CompleteStats(ctx, &summary.Node)
	pods := supervisor.Summarized(summary, p.Measured())
	p.completeFromCgroups(&summary.Node, pods)

	layout := p.limits.storage
	var targets []storage.Target
	dirs := make([][]string, len(pods))
	for i, pod := range pods {
		active := supervisor.ActivePod{Pod: pod.Pod}
		for _, run := range pod.Runs {
			active.Containers = append(active.Containers, run.Container)
		}
		// These include the emptyDirs.
		dirs[i] = layout.OfPod(active)
		for _, dir := range dirs[i] {
			targets = append(targets, storage.Files(dir))
		}
	}
	readings := p.disks.Read(ctx, targets)
	for i, pod := range pods {
		pod.Stats.EphemeralStorage = readings.Sum(summary.Node.Fs, dirs[i]...)
		for _, volume := range pod.Pod.Spec.Volumes {
			if volume.EmptyDir == nil {
				continue
			}
			if used := readings.Sum(nil, layout.OfEmptyDir(pod.Pod, &volume)...); used != nil {
				if volume.EmptyDir.Medium == v1.StorageMediumDefault {
					used = storage.Within(summary.Node.Fs, used)
				}
				pod.Stats.VolumeStats = append(pod.Stats.VolumeStats, stats.VolumeStats{Name: volume.Name, FsStats: *used})
			}
		}
	}
}
