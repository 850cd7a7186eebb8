// Package gates starts the controllers that are behind feature gates.
package gates

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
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

// Node is what the agent lends the controllers.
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
	if c.FeatureGates.Routes {
		on = append(on, routesGate())
	}
	if c.FeatureGates.LoadBalancer {
		on = append(on, balancerGate(c))
	}
	if c.FeatureGates.Admission {
		on = append(on, admissionGate(c))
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
