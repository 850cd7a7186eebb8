package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// shutdownLimit is how long the agent waits for its parts to stop. Leaving one
// behind is safe, as all state is written to survive a kill.
const shutdownLimit = 3 * time.Second

// Options is what Run needs.
type Options struct {
	// Config comes from LoadConfig.
	Config  *Config
	Open    provider.Open
	Version string
	Log     *slog.Logger
}

// agent holds what the steps of the start-up share.
type agent struct {
	Options
	state *statedir.Dir

	// tasks run until running ends, which the first error of one brings about.
	tasks   *errgroup.Group
	running context.Context

	health httpapi.Health
	// served is set once the start-up is over.
	served atomic.Pointer[servedNode]
}

// Run serves the node until ctx ends, and then returns nil. It stops no pod.
func Run(ctx context.Context, opts Options) error {
	opts.Log = opts.Log.With("node", opts.Config.NodeName)
	a := &agent{Options: opts}
	a.health.Ready = []httpapi.Check{{Name: "node", Run: a.checkReady}}
	a.Log.Info("starting", "version", a.Version, "provider", a.Config.Provider, "stateDir", a.Config.StateDir)

	var err error
	tenant := statedir.Tenant{Node: a.Config.NodeName, Provider: string(a.Config.Provider)}
	if a.state, err = statedir.Open(string(a.Config.StateDir), tenant); err != nil {
		return err
	}

	a.tasks, a.running = errgroup.WithContext(ctx)
	a.tasks.Go(a.start)
	stopped := make(chan error, 1)
	go func() {
		_ = a.tasks.Wait() // its error is the cause of running's end
		stopped <- a.state.Close()
	}()

	<-a.running.Done()
	failure := context.Cause(a.running)
	if ctx.Err() != nil {
		failure = nil
		a.Log.Info("stopping; pods are left running")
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
	ctx := a.running
	if limit := a.Config.StartupTimeout; limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, fmt.Errorf("VKUBELET_STARTUP_TIMEOUT (%s) ran out", limit))
		defer cancel()
	}

	if err := a.serveHealth(); err != nil {
		return err
	}
	client, server, err := a.connect(ctx)
	if err != nil {
		return err
	}
	if err := a.state.Migrate(); err != nil {
		return err
	}

	events := kube.NewEvents(client)
	context.AfterFunc(a.running, events.Close)
	n := a.newNode(client, server, events)
	// The Node comes last, so that no pod is sent to an agent that cannot serve it.
	for _, step := range []func(context.Context) error{n.syncWatches, n.node.Claim, n.adoptPods, n.serveKubeletAPI, n.register} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	a.served.Store(n)
	a.Log.Info("started")
	return nil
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

func (a *agent) serveHealth() error {
	if a.Config.MetricsAddr == "" {
		return nil
	}
	listener, err := net.Listen("tcp", string(a.Config.MetricsAddr))
	if err != nil {
		return fmt.Errorf("cannot serve health checks: %w; set VKUBELET_METRICS_ADDR to a free address, or to off", err)
	}
	a.Log.Info("serving health checks", "address", listener.Addr().String())
	a.launch("health listener", func(ctx context.Context) error { return httpapi.ServeHealth(ctx, listener, &a.health) })
	return nil
}

func (a *agent) checkReady(context.Context) error {
	n := a.served.Load()
	if n == nil {
		return errors.New("the agent is starting")
	}
	return n.node.CheckReady()
}
