// Package agent holds the order in which the parts of the node agent start and stop.
// A program does not call it itself, but through package cli.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"golang.org/x/sync/errgroup"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/gates"
	"github.com/vkubelet/vkubelet/agent/offline"
	"github.com/vkubelet/vkubelet/agent/pods/static"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/agent/systemd"
	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/leader"
	"github.com/vkubelet/vkubelet/provider"
)

// shutdownLimit is how long the agent waits for its parts to stop. Leaving one
// behind is safe, as all state is written to survive a kill.
const shutdownLimit = 3 * time.Second

// Options is what Run needs.
type Options struct {
	// Config comes from config.Load.
	Config *config.Config
	Log    *slog.Logger
	// Metrics serves /metrics.
	Metrics http.Handler
	// KubeletMetrics is part of the kubelet API's /metrics.
	KubeletMetrics prometheus.Gatherer
}

// agent holds what the steps of the start-up share.
type agent struct {
	Options
	state *statedir.Dir
	// These two are nil unless the pods live on this host.
	lastKnown  *offline.Store
	staticPods *static.Source

	// tasks run until running ends. The first error of a task ends it.
	tasks   *errgroup.Group
	running context.Context

	health  httpapi.Health
	service *systemd.Service
	// election is set once the agent contends for the lead.
	election atomic.Pointer[leader.Election]
	// opening guards provider, and is held while the provider opens. link connects it to the Node.
	opening  sync.Mutex
	provider provider.Provider
	link     providerLink
	// contact is begun only if the provider opens offline.
	contact contact
	// served is set once the start-up is over.
	served atomic.Pointer[servedNode]
}

// Run serves the node until ctx ends, and then returns nil. It stops no pod,
// unless the host is shutting down.
func Run(ctx context.Context, opts Options) error {
	opts.Log = opts.Log.With("node", opts.Config.NodeName)
	a := &agent{Options: opts, service: systemd.Connect(opts.Log)}
	a.health = a.newHealth()
	a.link.agent = a
	a.Log.Info("starting", "version", a.Config.Program.Version, "provider", a.Config.Provider, "stateDir", a.Config.StateDir)

	var err error
	tenant := statedir.Tenant{Node: a.Config.NodeName, Provider: a.Config.Provider}
	if a.state, err = statedir.Open(string(a.Config.StateDir), tenant); err != nil {
		if _, misnamed := errors.AsType[*statedir.TenantError](err); misnamed {
			return &config.Error{Mistakes: []string{err.Error()}}
		}
		return err
	}

	// The parts outlast ctx by as long as it takes to stop the pods.
	life, stop := context.WithCancel(kube.WithWaitListener(context.WithoutCancel(ctx), a.service.Waiting))
	defer stop()
	a.tasks, a.running = errgroup.WithContext(life)
	a.launch("systemd", func(ctx context.Context) error { return a.service.Run(ctx, a.status, a.health.CheckLive) })
	a.tasks.Go(func() error {
		err := a.start()
		if err != nil && ctx.Err() != nil && a.running.Err() == nil {
			// Returning the error would end the provider while it stops the pods.
			a.Log.Warn("the start-up failed during the shutdown", "error", err)
			return nil
		}
		return err
	})
	stopped := make(chan error, 1)
	go func() {
		_ = a.tasks.Wait() // its error is the cause of running's end
		if election := a.election.Load(); election != nil {
			election.Release()
		}
		stopped <- a.state.Close()
	}()

	var failure error
	select {
	case <-a.running.Done():
		failure = context.Cause(a.running)
	case <-ctx.Done():
		a.prepareToStop()
		stop()
	}
	select {
	case err = <-stopped:
	case <-time.After(shutdownLimit):
		a.Log.Warn("not waiting any longer for the agent's parts to stop")
	}
	return errors.Join(failure, err)
}

// start holds the order of the start-up. Each step leaves its tasks running.
func (a *agent) start() error {
	ctx, cancel := a.startupContext()
	defer cancel()
	if err := a.serveHealth(); err != nil {
		return err
	}
	if err := a.openLocalSources(); err != nil {
		return err
	}
	opensOffline := a.opensOffline()
	if opensOffline {
		if err := a.startStandalone(ctx); err != nil {
			return err
		}
	}
	a.launch("local API", a.serveLocalAPI)
	client, server, err := a.connect(ctx)
	if err != nil {
		return err
	}
	if opensOffline {
		a.launch("contact with the API server", func(ctx context.Context) error {
			a.contact.follow(ctx, client.Heartbeat, a.Config.NodeName)
			return nil
		})
	}
	if err := gates.RequireRights(ctx, a.Config, client, a.Log); err != nil {
		return err
	}
	if a.Config.LeaderElect {
		if err := a.awaitLead(client); err != nil {
			return err
		}
		// Standing by takes any time, and does not count.
		ctx, cancel = a.startupContext()
		defer cancel()
	}

	events := kube.NewEvents(client.CoreV1())
	context.AfterFunc(a.running, events.Close)
	n, err := a.newNode(client, server, events)
	if err != nil {
		return err
	}
	// The Node comes last, so that no pod is sent to an agent that cannot serve it.
	for _, step := range []func(context.Context) error{n.syncWatches, n.claim, n.adoptPods, n.serveKubeletAPI, n.prepareGates, n.register} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	a.served.Store(n)
	a.service.Ready()
	a.Log.Info("started")
	return nil
}

func (a *agent) startupContext() (context.Context, context.CancelFunc) {
	if limit := a.Config.StartupTimeout; limit > 0 {
		return context.WithTimeoutCause(a.running, limit, fmt.Errorf("VKUBELET_STARTUP_TIMEOUT (%s) ran out", limit))
	}
	return context.WithCancel(a.running)
}

// launch runs a task for the rest of the agent's life.
func (a *agent) launch(name string, task func(context.Context) error) {
	a.tasks.Go(func() error {
		if err := task(a.running); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		return nil
	})
}

const (
	// killAllowance is for the SIGKILL that follows the grace period, and the clean-up after it.
	killAllowance = 10 * time.Second
	// lastWrites lets the pods' last statuses reach the API server, if it is there.
	// What does not is written after the boot.
	lastWrites = time.Second
)

// prepareToStop leaves the pods alone, unless they are about to go down with the host.
func (a *agent) prepareToStop() {
	var pods provider.Suspender
	grace := a.Config.ShutdownGrace
	if a.Config.Kind.Capabilities.HostLocal && grace > 0 && a.service.HostIsStopping(a.running) {
		pods, _ = a.openedProvider().(provider.Suspender)
	}
	if pods == nil {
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
	// A standby may wait for ever, so systemd is told now that the unit has started.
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
