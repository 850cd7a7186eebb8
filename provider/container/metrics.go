//go:build linux

package container

import (
	"context"
	"path/filepath"
	"sync"

	"github.com/distribution/reference"
	"github.com/moby/sys/mountinfo"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/namespace"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// The kubelet API finds these by type assertion, which a changed signature would silently fail.
var _ interface {
	provider.CgroupMetricsReader
	provider.StatsCompleter
	provider.StorageStatsReader
} = (*node)(nil)

// CgroupMetrics implements provider.CgroupMetricsReader.
func (n *node) CgroupMetrics(ctx context.Context) (*provider.CgroupMetrics, error) {
	r, pods := n.runtime, n.Measured()
	imageDir, _ := r.images.Usage()
	disks := r.facts.disks()
	// This may wait, so it comes before the counters, which a scraper takes to be of one moment.
	readings := r.evictor.Disks().Read(ctx, r.rootTargets(imageDir, pods))
	imageFS := readings[storage.FileSystem(imageDir)]

	meter := r.cgroups.Meter()
	metrics, err := meter.Host(ctx, pods)
	if err != nil {
		return nil, err
	}
	root := &metrics.Cgroups[0]
	root.FileSystems = fileSystemUsage(disks.sandboxes, readings[storage.FileSystem(r.diskDir)])
	if disks.images != disks.sandboxes {
		root.FileSystems = append(root.FileSystems, fileSystemUsage(disks.images, imageFS)...)
	}
	traffic := r.podTraffic(pods, root.Interfaces)
	metrics.Cgroups = append(metrics.Cgroups, meter.Classes()...)
	images := imageNames{}
	for i, p := range pods {
		if pod, found := meter.Pod(p); found {
			metrics.Cgroups = append(metrics.Cgroups, pod)
		}
		sandbox := meter.Sandbox(p, pauseID(p.Pod))
		sandbox.Interfaces = traffic[i]
		metrics.Cgroups = append(metrics.Cgroups, sandbox)
		for _, run := range p.Runs {
			if c, found := meter.Container(run); found {
				c.Image = images.full(c.Image)
				c.FileSystems = fileSystemUsage(disks.images, readings.Sum(imageFS, r.images.WritableDir(run.ID)))
				metrics.Cgroups = append(metrics.Cgroups, c)
			}
		}
	}
	return metrics, nil
}

// rootTargets lists the node's file systems and the containers' writable layers.
func (r *ociRuntime) rootTargets(imageDir string, pods []supervisor.MeasuredPod) []storage.Target {
	targets := []storage.Target{storage.FileSystem(r.diskDir), storage.FileSystem(imageDir)}
	for _, p := range pods {
		for _, run := range p.Runs {
			targets = append(targets, storage.Files(r.images.WritableDir(run.ID)))
		}
	}
	return targets
}

// podTraffic returns each pod's interfaces. As under the kubelet, a pod on the host's network has the host's.
func (r *ociRuntime) podTraffic(pods []supervisor.MeasuredPod, host []provider.InterfaceTraffic) [][]provider.InterfaceTraffic {
	traffic := make([][]provider.InterfaceTraffic, len(pods))
	sets := make([]namespace.Set, len(pods))
	for i, p := range pods {
		sets[i] = r.podDirs(p.Pod.UID).namespaces()
		if p.Pod.Spec.HostNetwork {
			traffic[i] = host
		}
	}
	if err := namespace.VisitNetworks(sets, func(i int) { traffic[i] = hostinfo.ThreadInterfaces() }); err != nil {
		r.host.Log.Warn("cannot measure the pods' traffic", "error", err)
	}
	return traffic
}

// stateDisks are the devices that hold two folders of the state directory. One that is not known is empty.
type stateDisks struct{ sandboxes, images string }

// findDisksOnce reads the mount table, which grows with every container, only if a scrape asks.
func findDisksOnce(stateDir string) func() stateDisks {
	return sync.OnceValue(func() stateDisks {
		mounts, _ := mountinfo.GetMounts(nil)
		sourceOf := func(folder string) (source string) {
			longest := 0
			for _, m := range mounts {
				if len(m.Mountpoint) >= longest && volume.Within(filepath.Join(stateDir, folder), m.Mountpoint) {
					source, longest = m.Source, len(m.Mountpoint)
				}
			}
			return source
		}
		return stateDisks{sandboxes: sourceOf("sandboxes"), images: sourceOf("images")}
	})
}

func fileSystemUsage(device string, usage *stats.FsStats) []provider.FileSystemUsage {
	if usage == nil {
		return nil
	}
	return []provider.FileSystemUsage{{
		Device: device, UsedBytes: provider.FigureOf(usage.UsedBytes), CapacityBytes: provider.FigureOf(usage.CapacityBytes),
		Inodes: provider.FigureOf(usage.Inodes), FreeInodes: provider.FigureOf(usage.InodesFree),
	}}
}

// imageNames holds the names of images with their registries and tags, as containerd gives them. Parsing one is slow.
type imageNames map[string]string

func (n imageNames) full(name string) string {
	if n[name] == "" {
		n[name] = name
		if parsed, err := reference.ParseDockerRef(name); err == nil {
			n[name] = parsed.String()
		}
	}
	return n[name]
}
