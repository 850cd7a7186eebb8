//go:build linux

package routes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/network"
)

// Router implements provider.Router.
type Router struct {
	// Network has the bridge that the routes of other nodes lead to.
	Network *network.Network
	Log     *slog.Logger
}

// maxRetryDelay is the longest wait before the kernel is asked again.
const maxRetryDelay = 30 * time.Second

func newBackoff() wait.Backoff {
	return wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Cap: maxRetryDelay, Steps: math.MaxInt}
}

// Inspect says how the host's routes stand, and changes nothing.
func Inspect(topology provider.Topology) (provider.Routing, error) {
	plan, err := planRoutes(topology)
	for _, h := range plan.add {
		plan.Missing = append(plan.Missing, h.to)
	}
	return plan.Routing, err
}

// Route implements provider.Router.
func (r Router) Route(ctx context.Context, topology provider.Topology) (provider.Routing, error) {
	cidrs, unusable := network.ParsePodCIDRs(toStrings(topology.Self.PodCIDRs))
	if unusable != nil {
		// The pods of a Node that is registering again still use the routes that it has.
		return provider.Routing{Fault: unusable.Error()}, nil //nolint:nilerr // No retry helps; a change of the Node does.
	}
	// Owning the bridge is what makes the marked routes this agent's.
	if err := r.Network.KeepReachable(ctx, cidrs); err != nil {
		return provider.Routing{}, err
	}
	plan, err := planRoutes(topology)
	if err != nil {
		return provider.Routing{}, err
	}
	// A connection stays masqueraded for life, so the exemption comes before the route.
	if err := r.Network.ExemptPeers(ctx, plan.exempt); err != nil {
		return plan.Routing, err
	}
	for _, route := range plan.drop {
		err = cmp.Or(err, deleteRoute(route))
	}
	for _, h := range plan.add {
		// Unlike a replacement, this fails on a foreign route that has just appeared.
		switch refusal := netlink.RouteAdd(h.route()); {
		case refusal == nil:
			plan.Routed++
			r.Log.Info("route added", "to", h.to, "via", h.via, "peer", plan.owners[h.to])
		case concernsOneRoute(refusal):
			cause := fmt.Sprintf("the kernel refuses a route through %s: %v", h.via, refusal)
			plan.Unrouted = append(plan.Unrouted, provider.Unrouted{Node: plan.owners[h.to], CIDR: h.to, Cause: cause})
		default:
			plan.Missing = append(plan.Missing, h.to)
			err = cmp.Or(err, fmt.Errorf("the kernel refuses the route to %s: %w; the agent needs CAP_NET_ADMIN, and %s turned on", h.to, refusal, familyName(h.via)))
		}
	}
	return plan.Routing, err
}

// concernsOneRoute reports whether the kernel objects to the gateway, or the host has changed since the plan.
func concernsOneRoute(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains([]unix.Errno{unix.EINVAL, unix.EEXIST, unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.ENODEV}, errno)
}

// Withdraw removes the routes and their exemptions from masquerading, if this agent's state folder ever had any.
func (r Router) Withdraw(ctx context.Context) error {
	return r.Network.ForgetPeers(ctx, func() error {
		table, err := readRouteTable()
		for _, route := range table.ours {
			err = cmp.Or(err, deleteRoute(route))
		}
		return err
	})
}

// WithdrawUntilDone repeats Withdraw until it succeeds or ctx ends. It is for an agent whose Routes gate is off.
func (r Router) WithdrawUntilDone(ctx context.Context) {
	warned := false
	_ = newBackoff().DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		err := r.Withdraw(ctx)
		if err != nil && ctx.Err() == nil && !warned {
			r.Log.Warn("the Routes gate is off, but its routes remain; trying again", "error", err)
			warned = true
		}
		return err == nil, nil
	})
}
