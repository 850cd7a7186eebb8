//go:build linux

package container

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/storage/ephemeral"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

// CompleteStats implements provider.StatsCompleter.
func (n *node) CompleteStats(ctx context.Context, summary *stats.Summary) {
	r, pods := n.runtime, n.Measured()
	meter := r.cgroups.Meter()
	hostinfo.CompleteStats(ctx, &summary.Node)
	meter.CompleteNode(&summary.Node)
	summary.Node.SystemContainers = append(summary.Node.SystemContainers, meter.AllPods(summary))
	traffic := r.podTraffic(pods, hostinfo.Interfaces())
	summarized := supervisor.Summarized(summary, pods)
	for i, p := range summarized {
		meter.CompletePod(p)
		p.Stats.Network = hostinfo.NetworkStats(traffic[i])
	}

	imageDir, layerBytes := r.images.Usage()
	logDir := string(r.settings.LogDir)
	targets := append(r.rootTargets(imageDir, pods), storage.FileSystem(logDir))
	places := make([]podStorage, len(pods))
	for i, p := range pods {
		places[i] = r.storageOf(p)
		targets = places[i].appendTargets(targets)
	}
	readings := r.evictor.Disks().Read(ctx, targets)
	imageFS := readings[storage.FileSystem(imageDir)]
	imageBytes := uint64(layerBytes)
	for i, p := range summarized {
		p.Stats.VolumeStats = append(places[i].volumeStats(readings), r.csiVolumeStats(ctx, p.Pod.UID)...)
		p.Stats.EphemeralStorage = readings.Sum(summary.Node.Fs, places[i].ephemeral...)
		for _, run := range p.Runs {
			if c := p.StatsOf(run); c != nil {
				if c.Rootfs = readings.Sum(imageFS, r.images.WritableDir(run.ID)); c.Rootfs != nil {
					imageBytes += *c.Rootfs.UsedBytes
				}
				c.Logs = storage.Within(readings[storage.FileSystem(logDir)], c.Logs)
			}
		}
	}
	// As under containerd, the images and the containers' roots share a file system, and each entry counts both.
	if imageFS != nil {
		both := storage.Within(imageFS, &stats.FsStats{Time: imageFS.Time, UsedBytes: &imageBytes})
		summary.Node.Runtime = &stats.RuntimeStats{ImageFs: both, ContainerFs: both}
	}
}

// StorageStats implements provider.StorageStatsReader. It adds the claims to the supervisor's logs.
func (n *node) StorageStats(ctx context.Context) provider.StorageStats {
	r, stored := n.runtime, n.Supervisor.StorageStats(ctx)
	var local podStorage
	for _, p := range n.Measured() {
		local.volumes = append(local.volumes, r.podDirs(p.Pod.UID).localClaims(p.Pod)...)
		stored.Volumes = append(stored.Volumes, r.csiVolumeStats(ctx, p.Pod.UID)...)
	}
	stored.Volumes = append(stored.Volumes, local.volumeStats(r.evictor.Disks().Read(ctx, local.appendTargets(nil)))...)
	return stored
}

// podStorage says where a pod's figures of storage come from.
type podStorage struct {
	volumes []volumeStorage
	// ephemeral lists what counts as the pod's ephemeral storage. It is what eviction counts, in smaller parts.
	ephemeral []string
}

type volumeStorage struct {
	name  string
	claim *stats.PVCReference
	// files is empty for a volume that counts as all of its file system.
	fileSystem, files string
}

func (r *ociRuntime) storageOf(p supervisor.MeasuredPod) podStorage {
	dirs := r.podDirs(p.Pod.UID)
	s := podStorage{volumes: dirs.localClaims(p.Pod), ephemeral: []string{r.LogDir(p.Pod), dirs.etc(""), dirs.message(""), dirs.copies("")}}
	for _, run := range p.Runs {
		s.ephemeral = append(s.ephemeral, r.images.WritableDir(run.ID))
	}
	for i := range p.Pod.Spec.Volumes {
		spec := &p.Pod.Spec.Volumes[i]
		v := volumeStorage{name: spec.Name, fileSystem: r.diskDir}
		switch {
		case spec.EmptyDir != nil && spec.EmptyDir.Medium == v1.StorageMediumMemory:
			v.fileSystem = filepath.Join(dirs.emptyDirs(), spec.Name)
		case spec.EmptyDir != nil:
			v.files = filepath.Join(dirs.emptyDirs(), spec.Name)
		case spec.ConfigMap != nil && exists(dirs.configMap(spec.Name)):
			v.files = dirs.configMap(spec.Name)
		case podspec.HasFiles(spec):
			v.fileSystem, v.files = dirs.run, dirs.volume(spec.Name)
		default:
			continue
		}
		s.volumes = append(s.volumes, v)
		if v.fileSystem == r.diskDir {
			s.ephemeral = append(s.ephemeral, v.files)
		}
	}
	return s
}

func (s podStorage) appendTargets(targets []storage.Target) []storage.Target {
	for _, v := range s.volumes {
		if targets = append(targets, storage.FileSystem(v.fileSystem)); v.files != "" {
			targets = append(targets, storage.Files(v.files))
		}
	}
	for _, dir := range s.ephemeral {
		targets = append(targets, storage.Files(dir))
	}
	return targets
}

func (s podStorage) volumeStats(readings storage.Readings) (measured []stats.VolumeStats) {
	for _, v := range s.volumes {
		usage := readings[storage.FileSystem(v.fileSystem)]
		if v.files != "" {
			usage = readings.Sum(usage, v.files)
		}
		if usage != nil {
			measured = append(measured, stats.VolumeStats{Name: v.name, PVCRef: v.claim, FsStats: *usage})
		}
	}
	return measured
}

// localMark exists for a claim of a local PersistentVolume. The kubelet measures those, and none that is a hostPath.
func (d podDirs) localMark(volume string) string { return filepath.Join(d.run, "local", volume) }

func (d podDirs) markLocal(volume string) error {
	return errors.Join(os.MkdirAll(d.localMark(""), 0o700), mount.MakeFile(unix.AT_FDCWD, d.localMark(volume)))
}

// localClaims touches none of the volumes, which may hang.
func (d podDirs) localClaims(pod *v1.Pod) (volumes []volumeStorage) {
	for i := range pod.Spec.Volumes {
		spec := &pod.Spec.Volumes[i]
		if !isClaim(spec) || !exists(d.localMark(spec.Name)) {
			continue
		}
		if dir, err := os.Readlink(d.volume(spec.Name)); err == nil {
			volumes = append(volumes, volumeStorage{name: spec.Name, claim: claimOf(pod, spec), fileSystem: dir})
		}
	}
	return volumes
}

func claimOf(pod *v1.Pod, spec *v1.Volume) *stats.PVCReference {
	if spec.Ephemeral != nil {
		return &stats.PVCReference{Namespace: pod.Namespace, Name: ephemeral.VolumeClaimName(pod, spec)}
	}
	return &stats.PVCReference{Namespace: pod.Namespace, Name: spec.PersistentVolumeClaim.ClaimName}
}
