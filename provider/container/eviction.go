//go:build linux

package container

import (
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func (r *ociRuntime) imageOptions() image.Options {
	options := r.settings.Images
	// The Node lists its images, for the scheduler.
	options.Changed = r.host.Observer.NodeChanged
	options.Needed = r.neededImages
	options.Threshold = func(capacity image.Space) image.Space {
		return image.Space{Bytes: r.settings.Eviction.Disk(capacity.Bytes), Inodes: r.settings.Eviction.Inodes(capacity.Inodes)}
	}
	return options
}

func (r *ociRuntime) neededImages() (names []string) {
	for _, active := range r.pods.Active() {
		for _, ctr := range supervisor.PodContainers(active.Pod) {
			names = append(names, ctr.Image)
		}
	}
	return names
}

// reportDamagedImages tells the pods whose containers run from an image that was set aside.
func (r *ociRuntime) reportDamagedImages() {
	for _, active := range r.pods.Active() {
		for _, c := range active.Containers {
			if r.images.IsOrphan(c.ID) {
				r.host.Observer.Event(provider.Event{
					Pod: c.Pod, Container: c.Spec.Name, Warning: true, Reason: supervisor.ReasonDamagedRecord,
					Message: "The record of the container's image was damaged, and was set aside. The container goes on; its next start may need the registry",
				})
			}
		}
	}
}

func (r *ociRuntime) evictOptions() evict.Options {
	return evict.Options{
		Thresholds: r.settings.Eviction,
		Measure:    func() (evict.Supplies, error) { return evict.MeasureHost(r.diskDir, r.cgroups.MemoryAvailable) },
		Pods:       r.pods,
		Meter:      r.cgroups,
		Folders: evict.Folders{
			Disk:     r.diskDir,
			Sandbox:  func(uid types.UID) string { return r.sandbox(uid).disk },
			EmptyDir: func(uid types.UID, volume string) string { return filepath.Join(r.sandbox(uid).emptyDirs(), volume) },
			Tmpfs:    func(uid types.UID) string { return r.sandbox(uid).run },
			Logs:     r.LogDir,
			Writable: r.images.WritableDir,
		},
		Collect: r.images.Collect,
		Pulling: func() (bytes, inodes int64) {
			taken := r.images.Pulling()
			return taken.Bytes, taken.Inodes
		},
		RemoveLog: r.removeDeadLog,
		Changed:   r.host.Observer.NodeChanged,
		Log:       r.host.Log,
	}
}
