//go:build linux

package evict

import (
	"cmp"
	"context"
	"math"
	"os"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

const (
	// collectPeriod spaces out the collection of images while there is no pressure yet.
	collectPeriod = 5 * time.Minute
	// smallLog is the size below which a pod that still runs keeps the log of an ended
	// run. It frees next to nothing, and may be all that says why a container crashes.
	smallLog = 64 << 10
)

// collectImages starts at one and a half times the threshold and aims for twice
// it: at the default, from 85% full down to 80%.
func (m *Manager) collectImages(ctx context.Context, disk Supply, shortages []shortage) {
	short := func(name v1.ResourceName) bool {
		return slices.ContainsFunc(shortages, func(s shortage) bool { return s.resource == name })
	}
	threshold := m.options.Thresholds.Disk(disk.Capacity)
	near := disk.Capacity > 0 && disk.Available < threshold+threshold/2
	wanted := 2*threshold - disk.Available
	switch {
	case short(resourceInodes):
		// An image's size says nothing of how many files it has.
		wanted = math.MaxInt64
	case short(v1.ResourceEphemeralStorage), near && time.Since(m.collectedAt) >= collectPeriod:
	default:
		return
	}
	m.collectedAt = time.Now()
	freed, err := m.options.Collect(ctx, wanted)
	if err != nil && ctx.Err() == nil {
		m.options.Log.Warn("cannot remove unused images", "error", err)
	}
	if freed > 0 {
		m.options.Log.Info("removed unused images to make room", "bytes", freed)
	}
}

// removeDeadLogs removes the largest first, and no more than it must: unlike an
// image, a log cannot be fetched again.
func (m *Manager) removeDeadLogs(ctx context.Context) {
	type sizedLog struct {
		supervisor.DeadLog
		bytes int64
	}
	var logs []sizedLog
	for _, log := range m.options.Pods.DeadLogs() {
		if _, err := os.Lstat(log.Path); err != nil || !sameDisk(log.Path, m.options.Folders.Disk) {
			continue
		}
		if bytes, _ := crilog.Size(log.Path); log.PodFinished || bytes >= smallLog {
			logs = append(logs, sizedLog{log, bytes})
		}
	}
	slices.SortFunc(logs, func(a, b sizedLog) int { return cmp.Compare(b.bytes, a.bytes) })
	for _, log := range logs {
		if ctx.Err() != nil || len(m.diskShortages()) == 0 {
			return
		}
		if err := m.options.RemoveLog(log.DeadLog); err != nil {
			m.options.Log.Warn("cannot remove the log of an ended container", "path", log.Path, "error", err)
		} else {
			m.options.Log.Info("removed the log of an ended container to make room", "path", log.Path, "bytes", log.bytes)
		}
	}
}
