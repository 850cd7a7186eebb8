// Package link is an agent's end of the gateway: it keeps a connection for each Node, and serves its streams.
// A gateway that is away holds up nothing but the connections that need it.
package link

import (
	"context"
	"net"
	"net/netip"
	"sync"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"golang.org/x/sync/semaphore"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// windowBudget is by how much the windows of all of an agent's streams may grow.
	windowBudget = 32 << 20
	// parallelDials is how many of an agent's Nodes connect at once.
	parallelDials = 64
)

// Pods are those that the API server has bound to the agent's Nodes. No method blocks.
type Pods interface {
	Pods() []*v1.Pod
	// ClusterPod never returns a static pod.
	ClusterPod(types.UID) (*v1.Pod, bool)
}

// Options configure a Group.
type Options struct {
	Settings
	Client *kube.Client
	// Key is the one that the Nodes publish.
	Key   *gateway.Key
	Nodes []Node
	// KubeletAPI asks the gateway to carry the kubelet API.
	KubeletAPI bool
	Pods       Pods
}

// Group is the links of all the Nodes of one agent. Feed ServiceChanged from a watch, and call Registered for each Node.
type Group struct {
	opts    Options
	dialer  dialer
	dials   *semaphore.Weighted
	budget  *tunnel.Budget
	records *records
	kubelet *listener
	links   map[string]*link
}

// NewGroup makes no request.
func NewGroup(opts Options) *Group {
	g := &Group{
		opts: opts, dialer: dialer{opts.Settings, opts.Client, opts.Key}, dials: semaphore.NewWeighted(parallelDials),
		budget: tunnel.NewBudget(windowBudget), records: newRecords(opts.Settings), kubelet: newListener(), links: map[string]*link{},
	}
	for _, node := range opts.Nodes {
		g.links[node.Name] = newLink(g, node)
	}
	return g
}

// ServiceChanged takes a change of any Service, as a kube.Informer gives it.
func (g *Group) ServiceChanged(before, after *v1.Service) { g.records.serviceChanged(before, after) }

// Registered says that a new Node object has the Key. It never blocks.
func (g *Group) Registered(node string) { g.links[node].registered.Notify() }

// Address returns the gateway's last known address, which is invalid if there is none.
// The channel is closed when it may have changed.
func (g *Group) Address() (netip.Addr, <-chan struct{}) {
	record, outdated, _ := g.records.current() // with an error it is the last good one
	return record.Address, outdated
}

// KubeletAPI accepts the connections that the gateway carries to the kubelet API.
func (g *Group) KubeletAPI() net.Listener { return g.kubelet }

// Run keeps the links up until ctx ends. The gateway reaches pods through the provider, if that can dial them.
func (g *Group) Run(ctx context.Context, p provider.Provider) error {
	meter := otel.Meter("vkubelet")
	linked, err := meter.Int64ObservableGauge("vkubelet.gateway.linked", metric.WithDescription("1 while the node has its link to the gateway."))
	if err != nil {
		return err
	}
	observing, err := meter.RegisterCallback(func(_ context.Context, observer metric.Observer) error {
		for name, l := range g.links {
			var up int64
			if session, _, _ := l.state(); session != nil {
				up = 1
			}
			observer.ObserveInt64(linked, up, metric.WithAttributes(attribute.String("node", name)))
		}
		return nil
	}, linked)
	if err != nil {
		return err
	}

	var running sync.WaitGroup
	for _, l := range g.links {
		running.Go(func() { l.run(ctx, podDialerOf(p)) })
	}
	running.Wait()
	return observing.Unregister()
}
