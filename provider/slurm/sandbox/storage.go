//go:build linux

package sandbox

import (
	"context"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

const (
	// storagePeriod is the kubelet's.
	storagePeriod = 10 * time.Second
	// restFactor keeps the measuring of a pod with very many files to a twentieth of a core.
	restFactor = 20
)

// Watch evicts the pod if it outgrows an emptyDir's sizeLimit or its ephemeral storage. It returns when ctx ends.
func (s *Sandbox) Watch(ctx context.Context, pods *supervisor.Supervisor) {
	for wait := storagePeriod; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
		began := time.Now()
		for _, p := range pods.Active() {
			// The kubelet never evicts a critical pod.
			if podspec.IsCritical(p.Pod) {
				continue
			}
			if why, over := storage.OverLimit(ctx, p, storageLayout{s}); over {
				pods.Evict(p.Pod.UID, why)
			}
		}
		wait = max(storagePeriod, restFactor*time.Since(began))
	}
}

// storageLayout implements storage.Layout.
type storageLayout struct{ sandbox *Sandbox }

func (l storageLayout) OfPod(supervisor.ActivePod) []string {
	return []string{l.sandbox.disk, l.sandbox.options.Job.Logs()}
}

func (l storageLayout) OfContainer(c supervisor.Container) []string {
	return []string{l.sandbox.runOnDisk(c), filepath.Join(l.sandbox.options.Job.Logs(), c.Spec.Name)}
}

func (l storageLayout) OfEmptyDir(_ *v1.Pod, volume *v1.Volume) []string {
	if volume.EmptyDir.Medium == v1.StorageMediumMemory {
		return nil
	}
	return []string{l.sandbox.volumeDir(volume)}
}
