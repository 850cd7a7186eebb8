//go:build linux

package evict

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func (f Folders) ofPod(p supervisor.ActivePod) []string {
	dirs := []string{f.Sandbox(p.Pod.UID), f.Logs(p.Pod)}
	for _, c := range p.Containers {
		dirs = append(dirs, f.Writable(c.ID))
	}
	return dirs
}

func (f Folders) ofContainer(c supervisor.Container) []string {
	return []string{f.Writable(c.ID), filepath.Join(f.Logs(c.Pod), c.Spec.Name)}
}

// measureOnDisk leaves out the folders on other file systems, whose removal would not help this one.
func (f Folders) measureOnDisk(ctx context.Context, dirs []string) footprint {
	return measureFolders(ctx, slices.DeleteFunc(dirs, func(dir string) bool { return !sameDisk(dir, f.Disk) })...)
}

// overLimit says which of its storage limits a pod exceeds, if any. It reads
// nothing for a pod that has none.
func (f Folders) overLimit(ctx context.Context, p supervisor.ActivePod) string {
	for _, volume := range p.Pod.Spec.Volumes {
		// A volume in memory is mounted with its limit as its size.
		dir := volume.EmptyDir
		if dir == nil || dir.Medium != v1.StorageMediumDefault || dir.SizeLimit == nil || dir.SizeLimit.Sign() <= 0 {
			continue
		}
		// Printing a quantity writes to it, and the pod is shared.
		if limit := *dir.SizeLimit; measureFolders(ctx, f.EmptyDir(p.Pod.UID, volume.Name)).bytes > limit.Value() {
			return fmt.Sprintf("Usage of EmptyDir volume %q exceeds the limit %q. ", volume.Name, &limit)
		}
	}
	limit := resource.PodLimits(p.Pod, resource.PodResourcesOptions{})[v1.ResourceEphemeralStorage]
	if limit.Sign() <= 0 {
		return ""
	}
	used := measureFolders(ctx, f.ofPod(p)...).bytes
	if used > limit.Value() {
		return fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s. ", &limit)
	}
	for _, c := range p.Containers {
		own := c.Spec.Resources.Limits.StorageEphemeral()
		// No container holds more than its whole pod, which usually saves a second walk.
		if own.Sign() > 0 && used > own.Value() && measureFolders(ctx, f.ofContainer(c)...).bytes > own.Value() {
			return fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q. ", c.Spec.Name, own)
		}
	}
	return ""
}
