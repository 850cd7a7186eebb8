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
	progressAt, before := start, 0
	_ = wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(context.Context) (bool, error) { // the caller sees ctx
		all, served := m.countMounts()
		if all != before {
			progressAt, before = time.Now(), all
		}
		return all == 0 || served == 0 && time.Since(start) > m.timing.resetRegister || time.Since(progressAt) > m.timing.resetStall, nil
	})
}

// countMounts counts the volumes and their publications, and of those the ones whose driver is registered.
func (m *Manager) countMounts() (all, served int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range m.volumes {
		all += 1 + len(v.users)
		if m.newest(v.id.Driver) != nil {
			served += 1 + len(v.users)
		}
	}
	return all, served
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
