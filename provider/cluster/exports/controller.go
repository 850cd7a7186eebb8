// Package exports lets the cluster provider's pods reach exported home Services. It keeps a relay
// in the remote cluster, a mirror Service there for each export, and a link to the relay.
package exports

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"reflect"
	"sync"
	"time"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/relay"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const (
	// passPause lets a burst of changes share one pass.
	passPause = 20 * time.Millisecond
	// againDelay follows a pass that must wait for a watch, and retryDelay a failure.
	againDelay, retryDelay = 200 * time.Millisecond, 5 * time.Second
)

// Options are all required, but for Exports and NodeSelector.
type Options struct {
	// Exports is nil if the setting is off. A relay is then kept only for the pods that were made to use it.
	Exports provider.Exports
	Client  *remoteapi.Client
	Owner   remoteapi.Owner
	// Image is the relay's, and Domain the home cluster's.
	Image, Domain string
	NodeSelector  map[string]string
	// Tolerations returns those that a home pod has in the remote cluster.
	Tolerations func(home *v1.Pod) []v1.Toleration
	Log         *slog.Logger
	Observer    provider.Observer

	// Connection returns the context of the provider's connection, or why the remote cluster is unreachable.
	Connection func() (context.Context, error)
	// HasNamespace reports whether the remote namespace for a home one exists. EnsureNamespace returns nil once it is ready for use.
	HasNamespace    func(home string) bool
	EnsureNamespace func(ctx context.Context, home string) error
	// Wake says that Prepare may now have another answer for the pod. It must not block.
	Wake func(types.UID)
}

// Controller is the agent's side of the relay. Only Run and DialPod block, or call back into the provider but for Wake.
type Controller struct {
	opts         Options
	resync       chan struct{}
	connections  *relay.Limiter[types.UID]
	unidentified *relay.Limiter[netip.Addr]
	strangerLog  rate.Sometimes
	links        sync.WaitGroup

	mu   sync.Mutex
	pods map[types.UID]*pod
	// identifiedAny says that some connection has come from a pod's own address.
	identifiedAny bool
	// view is nil until a pass has succeeded, and failure is the last pass's error.
	view    *view
	failure error
	relays  map[types.UID]*relayPod
	// tableVersion counts the changes of the relay's table, and exportsVersion is the last that changed its Exports.
	tableVersion, exportsVersion int
	// changed is closed and replaced with each new tableVersion. The end of a pod's start makes one too.
	changed chan struct{}
}

// view is the remote cluster as a pass has left it. It is never modified.
type view struct {
	demand
	dnsAddress string
	// table is in order of name.
	table  []relay.Export
	byName map[types.NamespacedName]relay.Export
	routes map[int32]route
	// unmirrored says why an export's mirror is missing or outdated.
	unmirrored map[types.NamespacedName]error
	// notServing says why no pod of the relay serves, and is empty if one does.
	notServing string
}

// route is where a port of the relay leads.
type route struct {
	service types.NamespacedName
	port    int32
}

// New contacts nothing.
func New(opts Options) *Controller {
	return &Controller{
		opts: opts, resync: make(chan struct{}, 1), changed: make(chan struct{}),
		connections:  relay.NewLimiter[types.UID](relay.MaxPodConnections, relay.MaxConnections),
		unidentified: relay.NewLimiter[netip.Addr](relay.MaxPodConnections, relay.MaxConnections),
		strangerLog:  rate.Sometimes{Interval: time.Minute},
		pods:         map[types.UID]*pod{}, relays: map[types.UID]*relayPod{},
	}
}

// Resync asks for a pass, as after a change of the exports or a new connection.
func (c *Controller) Resync() {
	select {
	case c.resync <- struct{}{}:
	default:
	}
}

// Run makes a pass after each change, until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	defer c.links.Wait()
	r := newReconciler(c.opts, c.Resync)
	defer r.stopWatching()
	for ctx.Err() == nil {
		pause := passPause
		if connection, err := c.opts.Connection(); err == nil {
			if err = c.pass(ctx, connection, r); errors.Is(err, provider.ErrAgain) {
				pause = againDelay
			} else if err != nil {
				pause = retryDelay
			}
			if err != nil {
				c.Resync()
			}
		}
		sleep(ctx, pause)
		select {
		case <-ctx.Done():
		case <-c.resync:
		}
	}
}

func sleep(ctx context.Context, delay time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(delay):
	}
}

func (c *Controller) pass(ctx, connection context.Context, r *reconciler) error {
	wanted, dnsAddress := c.demand()
	if c.opts.Exports == nil && len(wanted.pods) == 0 {
		c.syncLinks(ctx, connection, nil)
		return r.removeAll(ctx, connection)
	}
	next, err := r.reconcile(ctx, connection, wanted, dnsAddress)
	if errors.Is(err, provider.ErrAgain) || connection.Err() != nil || ctx.Err() != nil {
		return provider.ErrAgain
	}
	c.publish(next, err)
	// Only this goroutine sets the view.
	if c.view != nil && r.isWatching() {
		c.syncLinks(ctx, connection, r.pods.List())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wakeLocked()
	return err
}

// demand also returns the name server's address that the newest pod was given, if any was.
func (c *Controller) demand() (wanted demand, dnsAddress string) {
	wanted = demand{pods: map[types.UID]string{}, exports: map[string][]*v1.Service{}}
	var newest time.Time
	c.mu.Lock()
	for uid, p := range c.pods {
		if p.usesRelay {
			wanted.pods[uid], wanted.exports[p.namespace] = p.namespace, nil
		}
		if p.usesRelay && p.dnsAddress == "" {
			wanted.tolerations = append(wanted.tolerations, c.opts.Tolerations(p.home)...)
		}
		if p.dnsAddress != "" && p.created.After(newest) {
			dnsAddress, newest = p.dnsAddress, p.created
		}
	}
	c.mu.Unlock()
	if c.opts.Exports != nil {
		for namespace := range wanted.exports {
			wanted.exports[namespace] = c.opts.Exports.For(namespace)
		}
	}
	return wanted, dnsAddress
}

// publish keeps the last view if the pass has failed, so that running pods are still served.
func (c *Controller) publish(next *view, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil && c.failure == nil {
		c.opts.Log.Warn("cannot keep the relay in the remote cluster; retrying", "error", err)
	}
	if c.failure = err; err != nil {
		return
	}
	if c.view == nil || !reflect.DeepEqual(c.view.table, next.table) {
		c.tableChangedLocked()
		c.exportsVersion = c.tableVersion
	}
	c.view = next
	if len(next.unmirrored) == 0 {
		return
	}
	for _, p := range c.pods {
		// A pod that waits is told by Prepare.
		if err := next.mirrorError(p.namespace); err != nil && p.dnsAddress != "" {
			c.warnOnceLocked(p, reasonUnmirrored, err.Error())
		}
	}
}

func (c *Controller) tableChangedLocked() {
	c.tableVersion++
	close(c.changed)
	c.changed = make(chan struct{})
}

func (c *Controller) wakeLocked() {
	for uid, p := range c.pods {
		if p.waiting {
			p.waiting = false
			c.opts.Wake(uid)
		}
	}
}
