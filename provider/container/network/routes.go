//go:build linux

package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
)

// firstRetry and lastRetry bound the pause before the kernel is asked again.
const firstRetry, lastRetry = 50 * time.Millisecond, 30 * time.Second

// InspectRoutes says how the host's routes stand, and changes nothing.
func InspectRoutes(topology provider.Topology) (provider.Routing, error) {
	plan, err := planRoutes(topology)
	for _, h := range plan.add {
		plan.Missing = append(plan.Missing, h.to)
	}
	return plan.Routing, err
}

// Route implements provider.Router.
func (n *Network) Route(ctx context.Context, topology provider.Topology) (provider.Routing, error) {
	cidrs, unusable := parsePodCIDRs(texts(topology.Self.PodCIDRs))
	if unusable != nil {
		// The pods of a Node that is registering again still use the routes that it has.
		return provider.Routing{Fault: unusable.Error()}, nil //nolint:nilerr // No retry helps; a change of the Node does.
	}
	// Owning the bridge is what makes the marked routes this agent's.
	if _, err := n.bridge.prepare(ctx, cidrs); err != nil {
		return provider.Routing{}, err
	}
	plan, err := planRoutes(topology)
	if err == nil {
		err = n.bridge.keepReachable(ctx, cidrs, plan.addresses)
	}
	if err != nil {
		return provider.Routing{}, err
	}
	// A connection stays masqueraded for life, so the exemption comes before the route.
	if err := n.bridge.exempt(ctx, plan.exempt); err != nil {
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
			n.host.Log.Info("route added", "to", h.to, "via", h.via, "peer", plan.owners[h.to])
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
