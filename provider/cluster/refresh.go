package cluster

import (
	"context"
	"fmt"
	"time"
)

// A kubelet rewrites a pod's volumes only when it syncs the pod: about once a minute, and
// at once when the pod changes. So a change of a mounted mirror is followed by one of an
// annotation. The kubelet reads the mirror from a watch of its own, which may be behind its
// watch of pods, so the annotation changes a second time after a pause.
const (
	refreshKey = ownPrefix + "volumes-version"
	// firstRefresh ends the annotation until its second change.
	firstRefresh = "-new"
	// refreshPause is also the least time between two refreshes, however often the mirrors change.
	refreshPause = 2 * time.Second

	// A mirror that many pods mount may change without end. So the node's pods share a budget of
	// refreshes, and when that is spent, each has one per busyRefreshPause.
	refreshesPerSecond, refreshBurst = 10, 500
	busyRefreshPause                 = 30 * time.Second
)

// refreshVolumes has the remote kubelet write the pod's volumes anew, if their mirrors have changed.
func (j *job) refreshVolumes(ctx context.Context) error {
	shown := j.remote.Annotations[refreshKey]
	if shown == j.volumesVersion || j.volumesVersion == "" {
		return nil
	}
	switch since := time.Since(j.refreshedAt); {
	case since < refreshPause:
		j.queue.AddAfter(task{pod: j.home.UID}, refreshPause-since)
		return nil
	case since < busyRefreshPause && !j.refreshBudget.Allow():
		j.queue.AddAfter(task{pod: j.home.UID}, refreshPause)
		return nil
	}
	next := j.volumesVersion + firstRefresh
	if shown == next {
		next = j.volumesVersion
	}
	if err := j.annotate(ctx, refreshKey, next); err != nil {
		return fmt.Errorf("cannot refresh the remote pod's volumes: %w", err)
	}
	if next != j.volumesVersion {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.live.refreshedAt = time.Now()
		j.queue.AddAfter(task{pod: j.home.UID}, refreshPause)
	}
	return nil
}
