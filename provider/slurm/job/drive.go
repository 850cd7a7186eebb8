//go:build linux

package job

import (
	"context"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const syncRetryDelay = time.Second

// drive hands the supervisor each Manifest, stops the pod when it must, and returns its finished status.
func (p *podProcess) drive(ctx context.Context) (provider.Status, error) {
	var synced *spool.Manifest
	var stopping stop
	awaitedNetwork := p.networkReady
	for {
		status, statusChanged := p.status.watch()
		manifest, manifestChanged := p.manifests.latest.watch()
		var clockChanged <-chan struct{}
		p.times.clock, clockChanged = p.manifests.clock.watch()
		// A signal that ended the containers must be known before their exits are judged.
		for len(p.signals) > 0 {
			p.times.note(<-p.signals, time.Now())
		}
		due, wakeAt := dueStop(stops(manifest, p.times), time.Now())
		if due.cause != "" && (stopping.cause == "" || due.by.Before(stopping.by)) {
			if stopping.cause == "" && due.interrupts(*status) {
				p.log.Info("stopping the pod", "reason", due.cause)
				p.reports.change(func(report *spool.Report) { report.Stopping = due.cause })
			}
			stopping = due
			// A pod that has not begun is finished at once. Any other's statuses follow by themselves.
			if stopped, _ := p.supervisor.Stop(ctx, manifest.Pod, due.by); stopped.Finished() {
				status = &stopped
			}
		}
		if status.Finished() {
			return *status, nil
		}
		if stopping.cause == "" && awaitedNetwork == nil && manifest != synced {
			if _, err := p.supervisor.Sync(ctx, manifest.Pod, p.manifests.inputs()); err == nil {
				synced = manifest
			} else {
				p.log.Warn("cannot sync the pod; retrying", "error", err)
				wakeAt = time.Now().Add(syncRetryDelay)
			}
		}

		var wake <-chan time.Time
		if !wakeAt.IsZero() {
			wake = time.After(time.Until(wakeAt))
		}
		select {
		case <-awaitedNetwork:
			awaitedNetwork = nil
		case received := <-p.signals:
			p.times.note(received, time.Now())
		case <-statusChanged:
		case <-manifestChanged:
		case <-clockChanged:
		case <-wake:
		case <-ctx.Done():
			return provider.Status{}, context.Cause(ctx)
		}
	}
}
