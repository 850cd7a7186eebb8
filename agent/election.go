package agent

import (
	"context"
	"fmt"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/leader"
)

// awaitLead returns once this agent is the one to serve the Node. Losing the lead
// ends the agent, so that none of its parts can act on what it knew as leader.
func (a *agent) awaitLead(client *kube.Client) error {
	config := a.Config
	election := leader.New(leader.Options{
		Client: client.Heartbeat.CoordinationV1(), Namespace: config.LeaderNamespace, Name: config.LeaderLease(), Timings: config.LeaderTimings(), Log: a.Log,
	})
	_, err := otel.Meter("vkubelet").Int64ObservableGauge("vkubelet.leader",
		metric.WithDescription("1 on the agent that serves the Node, and 0 on a standby."),
		metric.WithInt64Callback(func(_ context.Context, observer metric.Int64Observer) error {
			var leads int64
			if election.Leading() {
				leads = 1
			}
			observer.Observe(leads, metric.WithAttributes(attribute.String("node", config.NodeName)))
			return nil
		}))
	if err != nil {
		return err
	}
	a.election.Store(election)
	// Standing by is this agent's work for now, so its unit has started.
	a.service.Ready()

	won := make(chan struct{})
	a.tasks.Go(func() error { return election.Run(a.running, func() { close(won) }) })
	select {
	case <-won:
		return nil
	case <-a.running.Done():
		return fmt.Errorf("standing by: %w", context.Cause(a.running))
	}
}

// standby returns the election while this agent has yet to win it.
func (a *agent) standby() *leader.Election {
	if election := a.election.Load(); election != nil && !election.Leading() && a.served.Load() == nil {
		return election
	}
	return nil
}
