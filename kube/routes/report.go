package routes

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
)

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
