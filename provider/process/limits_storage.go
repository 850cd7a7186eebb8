package process

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

// storagePeriod is the kubelet's.
const storagePeriod = 10 * time.Second

// storageWatcher evicts the pods that outgrow an emptyDir's sizeLimit or their ephemeral
// storage, and one that fills the tmpfs.
type storageWatcher struct {
	runtime *hostRuntime
	poller  poller
}

func (w *storageWatcher) run(ctx context.Context, pods *supervisor.Supervisor) error {
	throttle := measureThrottle{}
	w.poller.poll(ctx, storagePeriod, func() (needed bool) {
		// The kubelet never evicts a critical pod.
		active := slices.DeleteFunc(pods.Active(), func(p supervisor.ActivePod) bool { return podspec.IsCritical(p.Pod) })
		if uid, message := w.findTmpfsHog(ctx, active); message != "" {
			pods.Evict(uid, supervisor.Eviction{Message: message, Signal: supervisor.SignalTmpfs})
		}
		throttle.prune()
		for _, p := range active {
			throttle.ifDue(p.Pod.UID, func() {
				if why, over := storage.OverLimit(ctx, p, w); over {
					pods.Evict(p.Pod.UID, why)
				}
			})
		}
		return len(active) > 0
	})
	return nil
}

// findTmpfsHog protects the tmpfs that holds all pods' Secrets: once it is full, no
// container can start. If less than a tenth is free, the pod that uses most is evicted,
// unless it uses less than a tenth. The message is empty if there is no such pod.
func (w *storageWatcher) findTmpfsHog(ctx context.Context, pods []supervisor.ActivePod) (hog types.UID, message string) {
	const tenth = 0.1
	layout := w.runtime.layout
	tmpfs := filepath.Dir(layout.memory.path())
	var stat unix.Statfs_t
	if tmpfs == layout.stateDir || unix.Statfs(tmpfs, &stat) != nil {
		return "", ""
	}
	// A total of zero means no limit.
	lacksBytes, lacksInodes := float64(stat.Bavail) < tenth*float64(stat.Blocks), float64(stat.Ffree) < tenth*float64(stat.Files)
	if !lacksBytes && !lacksInodes {
		return "", ""
	}
	most := tenth
	for _, p := range pods {
		used := storage.Measure(ctx, append(w.runtime.ownedIn(p.Pod.UID, tmpfs), layout.inMemory(p.Pod.UID))...)
		share := float64(used.Inodes) / float64(stat.Files)
		if lacksBytes {
			share = float64(used.Bytes) / float64(stat.Blocks) / float64(stat.Bsize)
		}
		if share > most {
			hog = p.Pod.UID
			most = share
			message = fmt.Sprintf("The node was low on room in %s, where it keeps Secrets and shared memory. The pod held %.0f%% of it. ", tmpfs, 100*share)
		}
	}
	return hog, message
}

// OfPod implements storage.Layout.
func (w *storageWatcher) OfPod(p supervisor.ActivePod) []string {
	dirs := append(w.runtime.ownedIn(p.Pod.UID, "/tmp", "/var/tmp"), w.runtime.scratch(p.Pod).tmp, w.runtime.LogDir(p.Pod))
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
