package exports

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/cluster/relay"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	dialTimeout = 15 * time.Second

	masqueradeHint = "If a pod of this node made it, the remote cluster masquerades traffic to Services " +
		"(as kube-proxy does with masqueradeAll, or a wrong clusterCIDR), and no pod can reach an exported Service."
)

// ErrNoLink says that DialPod has no relay to go through.
var ErrNoLink = errors.New("there is no link to the relay")

// serveCaller carries a connection that the relay has accepted to its home Service, if it is a pod's of this node.
func (c *Controller) serveCaller(ctx context.Context, caller relay.Caller, call tunnel.Call) {
	c.mu.Lock()
	to, routed := c.view.routes[caller.RelayPort]
	c.mu.Unlock()
	if !routed {
		call.Refuse(errors.New("the port leads to no Service"))
		return
	}
	uid := c.identify(ctx, caller.Source)
	if uid == "" {
		c.reportStranger(caller.Source, to.service)
		call.Refuse(errors.New("no pod of the node has the address"))
		return
	}
	release, ok := c.connections.Acquire(uid)
	if !ok {
		c.reportLimit(uid)
		call.Refuse(errors.New("too many connections"))
		return
	}
	defer release()

	dialling, cancel := context.WithTimeout(ctx, dialTimeout)
	conn, err := c.opts.Exports.Dial(dialling, uid, to.service, to.port)
	cancel()
	if err != nil {
		call.Refuse(err)
		return
	}
	tunnel.Splice(ctx, call.Accept(), conn)
}

// identify returns the pod that has the address, or nothing for a stranger. It waits only for the
// pods that are starting now: a later one may inherit the address of a stranger that has gone.
func (c *Controller) identify(ctx context.Context, source netip.Addr) types.UID {
	c.mu.Lock()
	defer c.mu.Unlock()
	holder := c.holderLocked(source)
	if holder == nil {
		holder = c.awaitHolderLocked(ctx, source)
	}
	if holder == nil {
		return ""
	}
	c.identifiedAny = true
	return holder.home.UID
}

// awaitHolderLocked lets go of the lock while it waits.
func (c *Controller) awaitHolderLocked(ctx context.Context, source netip.Addr) *pod {
	release, ok := c.unidentified.Acquire(source)
	if !ok {
		return nil
	}
	defer release()
	ctx, cancel := context.WithTimeout(ctx, relay.AddressWait)
	defer cancel()
	for candidates := slices.Collect(maps.Values(c.pods)); ctx.Err() == nil; {
		if candidates = slices.DeleteFunc(candidates, func(p *pod) bool { return !p.starting }); len(candidates) == 0 {
			break
		}
		changed := c.changed
		c.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-changed:
		}
		c.mu.Lock()
		if holder := c.holderLocked(source); slices.Contains(candidates, holder) {
			return holder
		}
	}
	return nil
}

// reportStranger tells the pods too, until one has been seen to keep its source address.
func (c *Controller) reportStranger(source netip.Addr, service types.NamespacedName) {
	c.strangerLog.Do(func() {
		c.opts.Log.Warn("the relay refused a connection from an address that no pod of this node has", "address", source, "service", service, "hint", masqueradeHint)
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.identifiedAny {
			return
		}
		for _, p := range c.pods {
			for _, offered := range c.view.exports[p.namespace] {
				if p.dnsAddress != "" && nameOf(offered) == service {
					c.warnOnceLocked(p, reasonStranger, fmt.Sprintf(
						"The relay refused a connection to %s from %s, which no pod of this node has. %s", service, source, masqueradeHint))
				}
			}
		}
	})
}

func (c *Controller) reportLimit(uid types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if p := c.pods[uid]; p != nil {
		c.warnOnceLocked(p, reasonLimit, fmt.Sprintf("A connection to an exported Service was refused: a pod may have %d, and the node's pods %d in all.",
			relay.MaxPodConnections, relay.MaxConnections))
	}
}

// DialPod connects to a port at the pod's own address, through the relay. The connection lasts no longer than ctx.
func (c *Controller) DialPod(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	link, address := c.wayTo(uid)
	if link == nil {
		return nil, ErrNoLink
	}
	stream, err := link.Dial(ctx, netip.AddrPortFrom(address, uint16(port)))
	if _, refused := errors.AsType[*tunnel.Refusal](err); refused || err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("connect from the relay to port %d of the remote pod: %w", port, err)
	} else if err != nil {
		return nil, ErrNoLink
	}
	return podStream{stream, context.AfterFunc(ctx, stream.Abort)}, nil
}

// wayTo returns no link unless the pod has an address. It prefers a relay that is not about to stop.
func (c *Controller) wayTo(uid types.UID) (link *relay.Link, address netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.pods[uid]
	if p == nil || len(p.addresses) == 0 || !p.hostNetwork && c.holderLocked(p.addresses[0]) != p {
		return nil, address
	}
	for _, r := range c.relays {
		if r.link != nil && (link == nil || r.serving) {
			link = r.link
		}
	}
	return link, p.addresses[0]
}

// podStream lets go of its context when it is closed.
type podStream struct {
	*tunnel.Stream
	detach func() bool
}

func (p podStream) Close() error {
	p.detach()
	return p.Stream.Close()
}
