// Package routes has the provider keep a route to the pods of every other Node, and reports how that goes.
package routes

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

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
