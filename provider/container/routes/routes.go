//go:build linux

package routes

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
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

// reloadDelay lets a firewall's script end first, so that the jumps to our chains come after its rules.
const reloadDelay = time.Second

// subscription is a kind of change that the kernel announces.
type subscription struct {
	name     string
	protocol int
	groups   []uint
	matters  func(syscall.NetlinkMessage) bool
}

// routeChanges includes links and addresses, as the kernel does not announce the IPv4 routes that it removes with one.
func routeChanges() subscription {
	return subscription{"routes", unix.NETLINK_ROUTE, []uint{
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
		unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF,
	}, affectsRoutes}
}

// firewallChanges gets no messages under legacy iptables. A message names its rule's chain, and the one that it jumps to.
func firewallChanges() subscription {
	return subscription{"firewall", unix.NETLINK_NETFILTER, []uint{unix.NFNLGRP_NFTABLES}, func(message syscall.NetlinkMessage) bool {
		return bytes.Contains(message.Data, []byte(network.ChainPrefix))
	}}
}

// WatchRoutes implements provider.Router.
func (r Router) WatchRoutes(ctx context.Context, drifted func()) {
	reloaded := time.AfterFunc(reloadDelay, func() {
		r.Network.RecheckRules()
		drifted()
	})
	defer reloaded.Stop()
	var watches sync.WaitGroup
	watches.Go(func() { firewallChanges().follow(ctx, r.Log, func() { reloaded.Reset(reloadDelay) }) })
	watches.Go(func() { routeChanges().follow(ctx, r.Log, drifted) })
	watches.Wait()
}

// follow calls changed for each message that matters, and whenever some may have been missed.
func (s subscription) follow(ctx context.Context, log *slog.Logger, changed func()) {
	backoff, warned := newBackoff(), false
	for {
		began := time.Now()
		err := s.listen(ctx, changed)
		if ctx.Err() != nil || errors.Is(err, unix.EPROTONOSUPPORT) {
			return // The latter is from a kernel that was built without the protocol.
		}
		// An overflow only says that much has changed at once.
		overflowed := errors.Is(err, unix.ENOBUFS)
		if overflowed || time.Since(began) > maxRetryDelay {
			backoff, warned = newBackoff(), false
		}
		if !overflowed && !warned {
			log.Warn("cannot follow the host's network changes; trying again", "changes", s.name, "error", err)
			warned = true
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(backoff.Step()):
		}
	}
}

func (s subscription) listen(ctx context.Context, changed func()) error {
	socket, err := nl.Subscribe(s.protocol, s.groups...)
	if err != nil {
		return err
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, socket.Close)()
	changed()
	for {
		messages, _, err := socket.Receive()
		if err != nil {
			return err
		}
		if slices.ContainsFunc(messages, s.matters) {
			changed()
		}
	}
}

// affectsRoutes leaves out what comes and goes with each pod: its link, and that link's link-local address and route.
func affectsRoutes(message syscall.NetlinkMessage) bool {
	switch message.Header.Type {
	case unix.RTM_NEWLINK:
		name := unix.ByteSliceToString(attributeOf(message, unix.IFLA_IFNAME))
		if name == network.BridgeName {
			// Its carrier comes and goes with the pods.
			return nl.DeserializeIfInfomsg(message.Data).Flags&unix.IFF_UP == 0
		}
		return !isPodLink(name)
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		return nl.DeserializeIfAddrmsg(message.Data).Scope != unix.RT_SCOPE_LINK
	case unix.RTM_NEWNETCONF:
		// After the family comes the link, which is -1 for a setting of the whole host, such as forwarding.
		attributes, _ := nl.ParseRouteAttr(message.Data[unix.NLMSG_ALIGNTO:])
		return len(attributes) > 0 && int32(nl.NativeEndian().Uint32(attributes[0].Value)) == -1
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		return nl.DeserializeRtMsg(message.Data).Table == unix.RT_TABLE_MAIN && !addressOf(attributeOf(message, unix.RTA_DST)).IsLinkLocalUnicast()
	}
	return false
}

// isPodLink knows the names that the bridge and bandwidth plugins give.
func isPodLink(name string) bool {
	return len(name) == len("veth01234567") && strings.HasPrefix(name, "veth") || strings.HasPrefix(name, "bwp")
}

func attributeOf(message syscall.NetlinkMessage, kind uint16) []byte {
	attributes, _ := syscall.ParseNetlinkRouteAttr(&message)
	for _, attribute := range attributes {
		if attribute.Attr.Type == kind {
			return attribute.Value
		}
	}
	return nil
}
