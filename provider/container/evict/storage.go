//go:build linux

package evict

import (
	"context"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

// OfPod implements storage.Layout.
func (f Folders) OfPod(p supervisor.ActivePod) []string {
	dirs := []string{f.Sandbox(p.Pod.UID), f.Logs(p.Pod)}
	for _, c := range p.Containers {
		dirs = append(dirs, f.Writable(c.ID))
	}
	return dirs
}

// OfContainer implements storage.Layout.
func (f Folders) OfContainer(c supervisor.Container) []string {
	return []string{f.Writable(c.ID), filepath.Join(f.Logs(c.Pod), c.Spec.Name)}
}

// OfEmptyDir implements storage.Layout.
func (f Folders) OfEmptyDir(pod *v1.Pod, volume *v1.Volume) []string {
	// A volume in memory is mounted with its limit as its size.
	if volume.EmptyDir.Medium != v1.StorageMediumDefault {
		return nil
	}
	return []string{f.EmptyDir(pod.UID, volume.Name)}
}

// measureOnDisk leaves out the folders on other file systems, whose removal would not help this one.
func (f Folders) measureOnDisk(ctx context.Context, dirs []string) storage.Footprint {
	return storage.Measure(ctx, slices.DeleteFunc(dirs, func(dir string) bool { return !sameDisk(dir, f.Disk) })...)
}
