//go:build linux

package container

import (
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func (r *ociRuntime) imageOptions() image.Options {
	options := r.options.Images
	// The Node lists its images, for the scheduler.
	options.Changed = r.host.Observer.NodeChanged
	options.Threshold = func(capacity image.Room) image.Room {
		return image.Room{Bytes: r.options.Eviction.Disk(capacity.Bytes), Inodes: r.options.Eviction.Inodes(capacity.Inodes)}
	}
	return options
}

func (r *ociRuntime) evictOptions(pods *supervisor.Supervisor) evict.Options {
	return evict.Options{
		Thresholds: r.options.Eviction,
		Measure:    func() (evict.Supplies, error) { return evict.MeasureHost(r.diskDir, r.cgroups.MemoryAvailable) },
		Pods:       pods,
		Meter:      r.cgroups,
		Folders: evict.Folders{
			Disk:     r.diskDir,
			Sandbox:  func(uid types.UID) string { return r.sandbox(uid).disk },
			EmptyDir: func(uid types.UID, volume string) string { return filepath.Join(r.sandbox(uid).emptyDirs(), volume) },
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
