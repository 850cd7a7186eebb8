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
	return options
}

func (r *ociRuntime) evictOptions(pods *supervisor.Supervisor) evict.Options {
	return evict.Options{
		Thresholds: r.options.Eviction,
		Measure:    func() (evict.Supplies, error) { return evict.MeasureHost(r.diskDir, r.cgroups.MemoryAvailable) },
		Pods:       pods,
		Meter:      r.cgroups,
		Folders: evict.Folders{
			Sandbox:  func(uid types.UID) string { return r.sandbox(uid).disk },
			EmptyDir: func(uid types.UID, volume string) string { return filepath.Join(r.sandbox(uid).emptyDirs(), volume) },
			Logs:     r.LogDir,
			Writable: r.images.WritableDir,
		},
		Collect: r.images.Collect,
		Changed: r.host.Observer.NodeChanged,
		Log:     r.host.Log,
	}
}
