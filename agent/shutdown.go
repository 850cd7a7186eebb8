package agent

import (
	"context"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// killAllowance is for the SIGKILL that follows the grace period, and the clean-up after it.
	killAllowance = 10 * time.Second
	// lastWrites lets the pods' last statuses reach the API server, if it is there.
	// What does not is written after the boot.
	lastWrites = time.Second
)

// prepareToStop leaves the pods alone, unless they are about to go down with the host.
func (a *agent) prepareToStop() {
	pods, _ := a.openedProvider().(provider.Suspender)
	grace := a.Config.ShutdownGrace
	if pods == nil || grace == 0 || !a.service.HostIsStopping(a.running) {
		a.service.Stopping(shutdownLimit)
		a.Log.Info("stopping; pods are left running")
		return
	}

	a.service.Stopping(grace + killAllowance + lastWrites + 2*shutdownLimit)
	a.Log.Info("the host is shutting down; stopping the pods", "within", grace)
	ctx, cancel := context.WithTimeout(a.running, grace+killAllowance)
	defer cancel()
	if err := pods.Suspend(ctx, time.Now().Add(grace)); err != nil {
		a.Log.Warn("some pods have not stopped", "error", err)
		return
	}
	select {
	case <-time.After(lastWrites):
	case <-ctx.Done():
	}
	a.Log.Info("the pods have stopped")
}
