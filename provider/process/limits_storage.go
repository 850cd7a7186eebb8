package process

import (
	"context"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

// storagePeriod is the kubelet's.
const storagePeriod = 10 * time.Second

// storageWatcher evicts the pods that outgrow an emptyDir's sizeLimit or their ephemeral storage.
type storageWatcher struct {
	runtime *hostRuntime
	poller  poller
}

func (w *storageWatcher) run(ctx context.Context, pods *supervisor.Supervisor) error {
	w.poller.poll(ctx, storagePeriod, func() (needed bool) {
		for _, p := range pods.Active() {
			// The kubelet never evicts a critical pod.
			if provider.IsCritical(p.Pod) || !storage.HasLimit(p.Pod) {
				continue
			}
			needed = true
			if message := storage.OverLimit(ctx, p, w); message != "" {
				pods.Evict(p.Pod.UID, supervisor.Eviction{Message: message, OwnLimit: true})
			}
		}
		return needed
	})
	return nil
}

// OfPod implements storage.Layout.
func (w *storageWatcher) OfPod(p supervisor.ActivePod) []string {
	scratch := w.runtime.scratch(p.Pod)
	dirs := []string{w.runtime.LogDir(p.Pod), scratch.tmp, scratch.shm}
	for _, volume := range p.Pod.Spec.Volumes {
		if volume.EmptyDir != nil {
			dirs = append(dirs, w.runtime.volumeDir(p.Pod, volume.Name))
		}
	}
	for _, c := range p.Containers {
		dirs = append(dirs, w.runtime.mountPointOf(c), w.runtime.messageFile(c))
	}
	return dirs
}

// OfContainer implements storage.Layout.
func (w *storageWatcher) OfContainer(c supervisor.Container) []string {
	return []string{w.runtime.mountPointOf(c), w.runtime.messageFile(c), filepath.Join(w.runtime.LogDir(c.Pod), c.Spec.Name)}
}

// OfEmptyDir implements storage.Layout.
func (w *storageWatcher) OfEmptyDir(pod *v1.Pod, volume *v1.Volume) []string {
	return []string{w.runtime.volumeDir(pod, volume.Name)}
}
