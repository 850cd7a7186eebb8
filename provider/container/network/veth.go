//go:build linux

package network

import (
	cnitypes "github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// unplug deletes a pod's veth pair from the bridge, and reports whether it did.
// The kernel drops the links at once, but then holds the caller for tens of
// milliseconds while it frees them. The plugin sits that out; unplug does not.
func unplug(added cnitypes.Result) bool {
	link := hostVeth(added)
	if link == nil {
		return false
	}
	updates, stop := make(chan netlink.LinkUpdate), make(chan struct{})
	defer close(stop)
	if netlink.LinkSubscribe(updates, stop) != nil {
		return false
	}
	gone := make(chan bool, 2)
	go func() { gone <- netlink.LinkDel(link) == nil }()
	go func() {
		// The subscription ends only if it is read to its end.
		for update := range updates {
			// The same message in the bridge's family only says that a port has left.
			if update.Header.Type == unix.RTM_DELLINK && update.Family == unix.AF_UNSPEC && int(update.Index) == link.Attrs().Index {
				gone <- true
			}
		}
	}()
	return <-gone
}

func hostVeth(added cnitypes.Result) netlink.Link {
	result, err := current.NewResultFromResult(added)
	if err != nil {
		return nil
	}
	for _, made := range result.Interfaces {
		if made.Sandbox != "" {
			continue
		}
		if link, err := netlink.LinkByName(made.Name); err == nil && link.Type() == "veth" {
			return link
		}
	}
	return nil
}
