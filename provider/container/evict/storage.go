//go:build linux

package evict

import (
	"context"
	"fmt"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/resource"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func (f Folders) ofPod(ctx context.Context, p supervisor.ActivePod) footprint {
	dirs := []string{f.Sandbox(p.Pod.UID), f.Logs(p.Pod)}
	for _, c := range p.Containers {
		dirs = append(dirs, f.Writable(c.ID))
	}
	return measureFolders(ctx, dirs...)
}

func (f Folders) ofContainer(ctx context.Context, c supervisor.Container) footprint {
	return measureFolders(ctx, f.Writable(c.ID), filepath.Join(f.Logs(c.Pod), c.Spec.Name))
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
	used := f.ofPod(ctx, p).bytes
	if used > limit.Value() {
		return fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s. ", &limit)
	}
	for _, c := range p.Containers {
		own := c.Spec.Resources.Limits.StorageEphemeral()
		// No container holds more than its whole pod, which usually saves a second walk.
		if own.Sign() > 0 && used > own.Value() && f.ofContainer(ctx, c).bytes > own.Value() {
			return fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q. ", c.Spec.Name, own)
		}
	}
	return ""
}
