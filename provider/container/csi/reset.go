//go:build linux

package csi

import (
	"context"
	"errors"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

var errAbandoned = errors.New("the node is being reset")

// Drain is for a reset that has begun to stop the pods with volumes. It waits for as long as the
// drivers undo those. From then on, the node unmounts by itself.
func (m *Manager) Drain(ctx context.Context) {
	defer m.abandon(errAbandoned)
	start := time.Now()
	progressAt, before := start, mountCounts{}
	_ = wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(context.Context) (bool, error) { // the caller sees ctx
		now := m.countMounts()
		if now.all != before.all || now.due > before.due {
			progressAt = time.Now()
		}
		before = now
		switch {
		case now.all == 0:
			return true, nil
		case now.due == 0:
			// The time that pods take to stop is not held against their drivers.
			return time.Since(progressAt) > m.timing.resetStop, nil
		default:
			return now.served == 0 && time.Since(start) > m.timing.resetRegister || time.Since(progressAt) > m.timing.resetStall, nil
		}
	})
}

// mountCounts counts volumes and their publications. Those that are due are held
// by no pod any more, and those that are served have a registered driver.
type mountCounts struct{ all, due, served int }

func (m *Manager) countMounts() (counts mountCounts) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range m.volumes {
		counts.all += 1 + len(v.users)
		if m.newest(v.id.Driver) != nil {
			counts.served += 1 + len(v.users)
		}
		if len(v.users) == 0 {
			counts.due++
		}
		for p := range v.users {
			if p.wanted.Err() != nil {
				counts.due++
			}
		}
	}
	return counts
}

// Reset unmounts what is still staged, once no pod is left and Run has returned. It removes only empty folders.
func (m *Manager) Reset() error {
	var errs []error
	for _, v := range m.volumes {
		if r := v.staging.record; r != nil {
			errs = append(errs, m.store.detach(*r))
		}
	}
	for _, pattern := range []string{stagingFolder + "/*", stagingFolder, "plugins/kubernetes.io"} {
		for _, folder := range m.store.glob(pattern) {
			_ = syscall.Rmdir(folder) // one that is in use stays
		}
	}
	return errors.Join(errs...)
}
