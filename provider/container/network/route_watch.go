//go:build linux

package network

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// reloadTime lets a firewall's script end first, so that the jumps to our chains come after its rules.
const reloadTime = time.Second

// feed is a kind of change that the kernel announces.
type feed struct {
	of       string
	protocol int
	groups   []uint
	matters  func(syscall.NetlinkMessage) bool
}

// routeFeed has links and addresses too: the IPv4 routes that go with one go unannounced.
func routeFeed() feed {
	return feed{"routes", unix.NETLINK_ROUTE, []uint{
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
		unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF,
	}, bearsOnRoutes}
}

// firewallFeed is silent under legacy iptables. A message names its rule's chain, and the one that it jumps to.
func firewallFeed() feed {
	return feed{"firewall", unix.NETLINK_NETFILTER, []uint{unix.NFNLGRP_NFTABLES}, func(message syscall.NetlinkMessage) bool {
		return bytes.Contains(message.Data, []byte(chainPrefix))
	}}
}

// WatchRoutes implements provider.Router.
func (n *Network) WatchRoutes(ctx context.Context, drifted func()) {
	reloaded := time.AfterFunc(reloadTime, func() {
		n.bridge.doubtRules()
		drifted()
	})
	defer reloaded.Stop()
	var watches sync.WaitGroup
	watches.Go(func() { firewallFeed().follow(ctx, n.host.Log, func() { reloaded.Reset(reloadTime) }) })
	watches.Go(func() { routeFeed().follow(ctx, n.host.Log, drifted) })
	watches.Wait()
}

// follow calls changed for each message that matters, and whenever some may have been missed.
func (f feed) follow(ctx context.Context, log *slog.Logger, changed func()) {
	pause := firstRetry
	for {
		began := time.Now()
		err := f.listen(ctx, changed)
		if errors.Is(err, unix.EPROTONOSUPPORT) {
			return // The kernel was built without it.
		}
		// An overflow only says that much has changed at once.
		if errors.Is(err, unix.ENOBUFS) || time.Since(began) > lastRetry {
			pause = firstRetry
		}
		if ctx.Err() == nil && !errors.Is(err, unix.ENOBUFS) && pause == firstRetry {
			log.Warn("cannot follow the host's "+f.of+"; trying again", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
			pause = min(2*pause, lastRetry)
		}
	}
}

func (f feed) listen(ctx context.Context, changed func()) error {
	socket, err := nl.Subscribe(f.protocol, f.groups...)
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
		if slices.ContainsFunc(messages, f.matters) {
			changed()
		}
	}
}

// bearsOnRoutes leaves out what comes and goes with each pod: its link, and that link's link-local address and route.
func bearsOnRoutes(message syscall.NetlinkMessage) bool {
	switch message.Header.Type {
	case unix.RTM_NEWLINK:
		name := unix.ByteSliceToString(attributeOf(message, unix.IFLA_IFNAME))
		if name == bridgeName {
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
