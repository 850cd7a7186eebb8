package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/vkubelet/vkubelet/kube"
)

// parallelSteps is how many Nodes are claimed or registered at once.
const parallelSteps = 16

// Group is all the Nodes of one agent, on one watch. Start Watch, wait for
// HasSynced, then call Claim, Describe and Register, in this order.
type Group struct {
	members  []*Controller
	byName   map[string]*Controller
	informer *kube.Informer[v1.Node]
}

// NewGroup makes a Controller for each of the options, which must not be empty.
func NewGroup(watcher kube.CoreClient, options []Options) *Group {
	g := &Group{byName: make(map[string]*Controller, len(options))}
	for _, opts := range options {
		member := New(opts)
		g.members = append(g.members, member)
		g.byName[opts.Name] = member
	}
	selector := fields.Everything()
	if len(options) == 1 { // which is all that a node's credentials allow
		selector = fields.OneTermEqualSelector(metav1.ObjectNameField, options[0].Name)
	}
	nodes := kube.ListWatch(watcher, watcher.CoreV1().Nodes(), selector.String())
	g.informer = kube.NewInformer(nodes, &v1.Node{}, g.trim, g.changed)
	return g
}

func (g *Group) trim(node *v1.Node) *v1.Node {
	if g.byName[node.Name] == nil {
		return &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.Name, ResourceVersion: node.ResourceVersion}}
	}
	node.ManagedFields = nil
	return node
}

func (g *Group) changed(before, after *v1.Node) {
	if member := g.byName[cmp.Or(after, before).Name]; member != nil {
		member.Observe(after)
	}
}

// Watch follows the Nodes until ctx ends.
func (g *Group) Watch(ctx context.Context) error {
	g.informer.RunWithContext(ctx)
	return nil
}

// HasSynced reports whether the Nodes that exist have been observed.
func (g *Group) HasSynced() bool { return g.informer.HasSynced() }

// First returns the first Node's controller. Most agents have no other.
func (g *Group) First() *Controller { return g.members[0] }

// Node is Controller.Node of a member.
func (g *Group) Node(name string) *v1.Node { return g.byName[name].Node() }

// Reread is Controller.Reread of a member.
func (g *Group) Reread(ctx context.Context, name string) (*v1.Node, error) {
	return g.byName[name].Reread(ctx)
}

// Advertise is Controller.Advertise of a member.
func (g *Group) Advertise(name string, at netip.AddrPort) { g.byName[name].Advertise(at) }

// ProviderChanged asks for the provider's description to be read again.
func (g *Group) ProviderChanged() {
	for _, member := range g.members {
		member.ProviderChanged()
	}
}

// Claim returns once this agent may serve every Node.
func (g *Group) Claim(ctx context.Context) error {
	// Taking over a Node from another holder takes a whole Lease duration, so all such claims run in parallel.
	atOnce := parallelSteps
	for _, member := range g.members {
		if _, watched := member.snapshot(); watched != nil && member.opts.HolderOf(watched) != ThisAgent {
			atOnce++
		}
	}
	return g.each(ctx, atOnce, (*Controller).Claim)
}

// Describe waits for the provider's first description, which all the Nodes share.
func (g *Group) Describe(ctx context.Context, p Describer) error {
	return g.each(ctx, parallelSteps, func(c *Controller, ctx context.Context) error { return c.Describe(ctx, p) })
}

// Register registers each Node, and at once hands its Controller.Run to launch:
// the first must heartbeat while the last wait for their turn.
func (g *Group) Register(ctx context.Context, port int32, launch func(run func(context.Context) error)) error {
	return g.each(ctx, parallelSteps, func(c *Controller, ctx context.Context) error {
		err := c.Register(ctx, port)
		if err == nil {
			launch(c.Run)
		}
		return err
	})
}

func (g *Group) each(ctx context.Context, atOnce int, step func(*Controller, context.Context) error) error {
	steps, ctx := errgroup.WithContext(ctx)
	steps.SetLimit(atOnce)
	for _, member := range g.members {
		steps.Go(func() error { return step(member, ctx) })
	}
	return steps.Wait()
}

// Check returns the first error of a check, such as (*Controller).CheckReady.
func (g *Group) Check(check func(*Controller) error) error {
	for _, member := range g.members {
		if err := check(member); err != nil && len(g.members) > 1 {
			return fmt.Errorf("%s: %w", member.opts.Name, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// PublishMetrics reports on the least healthy Node, until ctx ends.
func (g *Group) PublishMetrics(ctx context.Context) error {
	meter := otel.Meter("vkubelet")
	heartbeat, heartbeatErr := meter.Float64ObservableGauge("vkubelet.heartbeat.age",
		metric.WithUnit("s"), metric.WithDescription("Time since the API server last took a heartbeat."))
	ready, readyErr := meter.Int64ObservableGauge("vkubelet.node.ready",
		metric.WithDescription("1 while the API server is reached and holds the Node as Ready."))
	if err := errors.Join(heartbeatErr, readyErr); err != nil {
		return err
	}
	registration, err := meter.RegisterCallback(func(_ context.Context, observer metric.Observer) error {
		var isReady int64
		if g.Check((*Controller).CheckReach) == nil && g.Check((*Controller).CheckReady) == nil {
			isReady = 1
		}
		var oldest float64
		for _, member := range g.members {
			oldest = max(oldest, age(&member.progress.lastHeartbeat).Seconds())
		}
		observer.ObserveInt64(ready, isReady)
		observer.ObserveFloat64(heartbeat, oldest)
		return nil
	}, heartbeat, ready)
	if err == nil {
		context.AfterFunc(ctx, func() { _ = registration.Unregister() })
	}
	return err
}
