// Package routes has the provider keep a route to the pods of every other Node, and reports how that goes.
package routes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	// debounce makes one pass of a burst of changes, and limits the rate if another program keeps undoing the routes.
	debounce              = 100 * time.Millisecond
	firstRetry, lastRetry = 500 * time.Millisecond, 30 * time.Second
)

// Options configure a Controller.
type Options struct {
	LocalNode
	Client kube.CoreClient
	Router provider.Router
	// Report sets the Node's NetworkUnavailable condition, and never blocks.
	Report func(node.PodNetwork)
	// Event records an event about the Node, and never blocks.
	Event func(eventType, reason, message string)
	Log   *slog.Logger
}

// Controller follows the Nodes. Start Watch, wait for HasSynced, then call Apply and Run, in this order.
type Controller struct {
	opts     Options
	informer *kube.Informer[v1.Node]
	wake     kube.Signal
	// routing is the outcome of the last pass.
	routing atomic.Pointer[provider.Routing]
	// warned holds the ranges that were last logged as unrouted. Only the caller of Apply uses it.
	warned []provider.Unrouted
	// failedAt is the resource version at which the watch was last reported to fail.
	failedAt atomic.Pointer[string]
}

// New makes a Controller.
func New(opts Options) (*Controller, error) {
	nodes := kube.ListWatch(opts.Client, opts.Client.CoreV1().Nodes(), "")
	c := &Controller{opts: opts, wake: kube.NewSignal()}
	c.routing.Store(&provider.Routing{})
	c.informer = kube.NewInformer(nodes, &v1.Node{}, trimNode, func(before, after *v1.Node) {
		if !sameRoutes(cmp.Or(before, &v1.Node{}), cmp.Or(after, &v1.Node{})) {
			c.wake.Notify()
		}
	})
	return c, c.informer.SetWatchErrorHandler(c.watchFailed)
}

// Watch follows the Nodes until ctx ends.
func (c *Controller) Watch(ctx context.Context) error {
	c.informer.RunWithContext(ctx)
	return nil
}

// watchFailed warns once for each outage. The informer tries again by itself.
func (c *Controller) watchFailed(reflector *cache.Reflector, err error) {
	if errors.Is(err, io.EOF) || errors.Is(err, context.Canceled) || apierrors.IsResourceExpired(err) || apierrors.IsGone(err) {
		return
	}
	at := reflector.LastSyncResourceVersion()
	if last := c.failedAt.Swap(&at); last == nil || *last != at {
		c.opts.Log.Warn("cannot follow the Nodes, so the routes to their pods stay as they are", "error", err)
		if apierrors.IsForbidden(err) {
			c.opts.Event(v1.EventTypeWarning, reasonFailed, "The routes no longer follow the Nodes: "+err.Error())
		}
	}
}

// HasSynced reports whether every Node has been seen. Before that, a pass would remove good routes.
func (c *Controller) HasSynced() bool { return c.informer.HasSynced() }

// Apply makes one pass, and reports whether it needs no repeating.
func (c *Controller) Apply(ctx context.Context) bool {
	routing, err := c.opts.Router.Route(ctx, c.opts.Topology(c.informer.List()))
	if err != nil && routing.Fault == "" {
		routing.Fault = err.Error()
	}
	if ctx.Err() == nil {
		c.report(routing)
	}
	return err == nil
}

// Run makes a pass after each change of the Nodes or the host, until ctx ends.
func (c *Controller) Run(ctx context.Context) error {
	unpublish, err := c.publishMetrics()
	if err != nil {
		return err
	}
	defer unpublish()
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { c.opts.Router.WatchRoutes(ctx, c.wake.Notify) })

	c.wake.Notify() // Apply may have failed
	backoff := kube.Backoff(firstRetry, lastRetry)
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-retry:
		case <-c.wake:
			if !kube.Sleep(ctx, debounce) {
				return nil
			}
			select { // this pass also covers what changed during the pause
			case <-c.wake:
			default:
			}
		}
		retry = nil
		if c.Apply(ctx) {
			backoff = kube.Backoff(firstRetry, lastRetry)
		} else {
			retry = time.After(backoff.Step())
		}
	}
}

const (
	reasonFailed = "FailedToCreateRoute"
	// maxNamed bounds the ranges that one message names.
	maxNamed = 3
)

// report keeps the node schedulable whatever is wrong with a peer: every node
// sees that peer, so one odd Node would take them all out of service.
func (c *Controller) report(now provider.Routing) {
	before := c.routing.Swap(&now)
	switch {
	case now.Fault != "":
		c.opts.Report(node.PodNetwork{Message: now.Fault})
	case len(now.Unrouted) > 0:
		c.opts.Report(node.PodNetwork{Routable: true, Message: "this node's pods are routable, but it has no route to " + summarise(now.Unrouted)})
	default:
		// A count here would have every Node written each time that one joins.
		c.opts.Report(node.PodNetwork{Routable: true, Message: "this node has a route to the pods of every other node"})
	}

	if now.Fault != before.Fault && now.Fault != "" {
		c.opts.Log.Warn("the pod network is unavailable", "reason", now.Fault)
	} else if now.Fault != before.Fault {
		c.opts.Log.Info("the pod network is available")
	}
	// A fault of this host, such as a link that is down, makes every peer unreachable, so none is named.
	if now.Fault == "" {
		c.warnOfUnrouted(now.Unrouted)
	}
}

// warnOfUnrouted warns once about each range that has no route.
func (c *Controller) warnOfUnrouted(unrouted []provider.Unrouted) {
	fresh := slices.DeleteFunc(slices.Clone(unrouted), func(u provider.Unrouted) bool { return slices.Contains(c.warned, u) })
	c.warned = unrouted
	for _, u := range fresh {
		c.opts.Log.Warn("no route to a node's pods", "peer", u.Node, "to", u.CIDR, "reason", u.Cause)
	}
	if len(fresh) > 0 {
		c.opts.Event(v1.EventTypeWarning, reasonFailed, "No route to "+summarise(fresh))
	}
}

func summarise(unrouted []provider.Unrouted) string {
	var parts []string
	for _, u := range unrouted[:min(len(unrouted), maxNamed)] {
		parts = append(parts, u.String())
	}
	if more := len(unrouted) - len(parts); more > 0 {
		parts = append(parts, fmt.Sprintf("%d more, which vkubelet doctor lists", more))
	}
	return strings.Join(parts, "; nor to ")
}

func (c *Controller) publishMetrics() (unpublish func(), err error) {
	meter := otel.Meter("vkubelet")
	ranges, rangesErr := meter.Int64ObservableGauge("vkubelet.routes",
		metric.WithDescription("Pod CIDRs of other nodes, by whether this host has a route to them."))
	available, availableErr := meter.Int64ObservableGauge("vkubelet.network.available",
		metric.WithDescription("1 while this node's pod network is routable."))
	if err := errors.Join(rangesErr, availableErr); err != nil {
		return nil, err
	}
	registration, err := meter.RegisterCallback(func(_ context.Context, observer metric.Observer) error {
		routing := c.routing.Load()
		var isAvailable int64
		if routing.Fault == "" {
			isAvailable = 1
		}
		observer.ObserveInt64(available, isAvailable)
		observer.ObserveInt64(ranges, int64(routing.Routed), metric.WithAttributes(attribute.String("state", "routed")))
		observer.ObserveInt64(ranges, int64(len(routing.Unrouted)+len(routing.Missing)), metric.WithAttributes(attribute.String("state", "unrouted")))
		return nil
	}, ranges, available)
	return func() { _ = registration.Unregister() }, err
}
