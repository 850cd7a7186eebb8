// Package gates starts the controllers that are behind feature gates.
package gates

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"

	"golang.org/x/sync/errgroup"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/balancer"
	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/kube/routes"
	"github.com/vkubelet/vkubelet/kube/webhook"
	"github.com/vkubelet/vkubelet/provider"
)

// Gate is a controller that runs only if its feature gate is on.
type Gate struct {
	Name string
	// Manifest is the file in deploy/kubernetes that grants the rights.
	Manifest string

	rights []kube.Right
	// prepare runs once the provider is open, before the Node is registered. What it
	// returns runs from the registration on, for the rest of the agent's life.
	prepare func(context.Context, Node) (run func(context.Context) error, err error)
}

// The gates' names.
const (
	Routes       = "Routes"
	LoadBalancer = "LoadBalancer"
	Admission    = "Admission"
)

// Node holds the parts of the agent that the controllers use.
type Node struct {
	Config   *config.Config
	Client   *kube.Client
	IP       netip.Addr
	Nodes    *node.Group
	Events   *kube.Events
	Provider provider.Provider
	Log      *slog.Logger
	// Launch runs a task for the rest of the agent's life.
	Launch func(name string, task func(context.Context) error)
	// AwaitSync waits for a watch's first list.
	AwaitSync func(ctx context.Context, of string, synced func() bool) error
}

// Enabled returns the gates that are on.
func Enabled(c *config.Config) []Gate {
	var on []Gate
	watchNodes := kube.Right{Verbs: []string{"list", "watch"}, Resource: "nodes"}
	if c.FeatureGates.Routes {
		on = append(on, Gate{Name: Routes, Manifest: "routes.yaml", rights: []kube.Right{watchNodes}, prepare: prepareRoutes})
	}
	if c.FeatureGates.LoadBalancer {
		// An agent of one namespace reads them all too, as a port may be taken in any.
		rights := []kube.Right{
			watchNodes,
			{Verbs: []string{"list", "watch"}, Group: discoveryv1.GroupName, Resource: "endpointslices"},
			{Verbs: []string{"patch"}, Resource: "services", Subresource: "status", Namespace: c.Namespace},
		}
		on = append(on, Gate{Name: LoadBalancer, Manifest: "load-balancer.yaml", rights: rights, prepare: prepareBalancer})
	}
	if c.FeatureGates.Admission {
		on = append(on, Gate{Name: Admission, Manifest: "admission.yaml", rights: WebhookScope(c).Rights(), prepare: prepareAdmission})
	}
	return on
}

// MissingRights says which of the gate's rights the agent lacks, or nothing.
func (g Gate) MissingRights(ctx context.Context, client *kube.Client) (string, error) {
	var missing []string
	for _, right := range g.rights {
		denied, err := client.Denied(ctx, right)
		if err != nil {
			return "", err
		}
		if len(denied.Verbs) > 0 {
			missing = append(missing, denied.String())
		}
	}
	return strings.Join(missing, "; "), nil
}

// GrantCommand returns the command that grants the rights.
func (g Gate) GrantCommand() string { return "kubectl apply -f deploy/kubernetes/" + g.Manifest }

// RequireRights fails if the agent lacks the rights of a gate that is on. The error is not
// a *config.Error, so that systemd tries again: the manifest may yet be applied,
// and an API server that has just started denies what it will soon allow.
func RequireRights(ctx context.Context, c *config.Config, client *kube.Client, log *slog.Logger) error {
	var refusals []string
	for _, g := range Enabled(c) {
		var missing string
		err := kube.Await(ctx, log, "the review of the "+g.Name+" gate's rights", func(ctx context.Context) (err error) {
			missing, err = g.MissingRights(ctx, client)
			return err
		})
		if err != nil {
			return err
		}
		if missing != "" {
			refusals = append(refusals, fmt.Sprintf("the %s gate is on, but the agent may not %s: run %s", g.Name, missing, g.GrantCommand()))
		}
	}
	if refusals != nil {
		return fmt.Errorf("%s (or change %s)", strings.Join(refusals, ", and "), config.GatesVariable)
	}
	return nil
}

// Prepare readies the controllers of the gates that are on. Call it once the provider
// is open, and call start once the Node is registered.
func Prepare(ctx context.Context, n Node) (start func(), err error) {
	enabled := Enabled(n.Config)
	runs := make([]func(context.Context) error, len(enabled))
	for i, g := range enabled {
		if runs[i], err = g.prepare(ctx, n); err != nil {
			return nil, fmt.Errorf("the %s gate: %w", g.Name, err)
		}
	}
	return func() {
		for i, g := range enabled {
			n.Launch("the "+g.Name+" gate", runs[i])
		}
	}, nil
}

// RoutesLocalNode says where the node with this address is, for the Routes gate.
func RoutesLocalNode(ctx context.Context, c *config.Config, client *kube.Client, ip netip.Addr) routes.LocalNode {
	return routes.LocalNode{NodeName: c.NodeName, Addresses: c.NodeIPs(ip), APIServer: routes.ServerAddresses(ctx, client.URL.Hostname())}
}

// prepareRoutes makes the first pass, so that the Node's first write has the true condition.
func prepareRoutes(ctx context.Context, n Node) (func(context.Context) error, error) {
	router, ok := n.Provider.(provider.Router)
	if !ok {
		return nil, fmt.Errorf("the %s provider keeps no routes", n.Config.Provider)
	}
	controller, err := routes.New(routes.Options{
		LocalNode: RoutesLocalNode(ctx, n.Config, n.Client, n.IP),
		Client:    n.Client,
		Router:    router,
		Report:    n.Nodes.First().SetPodNetwork,
		Event:     n.Events.Recorder(n.Config.NodeName).Node,
		Log:       n.Log,
	})
	if err != nil {
		return nil, err
	}
	n.Launch("watch of all Nodes", controller.Watch)
	if err := n.AwaitSync(ctx, "all Nodes", controller.HasSynced); err != nil {
		return nil, err
	}
	controller.Apply(ctx)
	return controller.Run, nil
}

func prepareBalancer(ctx context.Context, n Node) (func(context.Context) error, error) {
	backend, mirrors := n.Provider.(provider.Balancer)
	if mirrors {
		if err := backend.CheckBalancer(ctx); err != nil {
			return nil, err
		}
	}
	return func(ctx context.Context) error {
		balancer.Run(ctx, balancer.Options{
			Client: n.Client, Node: n.Config.NodeName, Namespace: n.Config.Namespace, Backend: backend,
			Event: n.Events.Recorder(n.Config.NodeName).Service, Log: n.Log,
		})
		return nil
	}, nil
}

// WebhookScope says which pods the Admission gate's webhook reviews.
func WebhookScope(c *config.Config) webhook.Scope {
	return webhook.Scope{NodeName: c.NodeName, Numbered: c.NodeCount > 1, Provider: c.Provider, Namespace: c.Namespace}
}

func prepareAdmission(_ context.Context, n Node) (func(context.Context) error, error) {
	c := n.Config
	pair, caBundle, err := httpapi.WebhookPair(c.NodeName, n.IP.AsSlice())
	if err != nil {
		return nil, fmt.Errorf("cannot make the webhook's certificate: %w", err)
	}
	listener, err := net.Listen("tcp", c.ListenOn(c.AdmissionPort))
	if err != nil {
		return nil, fmt.Errorf("cannot serve the webhook: %w; check %s and VKUBELET_LISTEN_ADDRESS", err, config.AdmissionPortVariable)
	}
	reviewer := admission.Reviewer{
		NodeNames: sets.New(c.NodeNames()...), Node: n.Nodes.Node,
		Provider: c.Provider, Backend: n.Provider, Namespace: c.Namespace, Trim: c.Kind.TrimPod,
	}
	registration := webhook.Registration{
		Scope: WebhookScope(c), Client: n.Client, Owner: n.Nodes.First().Node, Log: n.Log,
		Address: netip.AddrPortFrom(n.IP, listener.Addr().(*net.TCPAddr).AddrPort().Port()), CABundle: caBundle,
	}
	return func(ctx context.Context) error {
		tasks, ctx := errgroup.WithContext(ctx)
		tasks.Go(func() error {
			return httpapi.ServeWebhook(ctx, listener, httpapi.WebhookOptions{Certificate: pair, Review: reviewer.Review, Log: n.Log})
		})
		tasks.Go(func() error { return registration.Run(ctx) })
		return tasks.Wait()
	}, nil
}
