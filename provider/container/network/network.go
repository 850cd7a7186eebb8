//go:build linux

package network

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// Network attaches pods. Calls for one pod must be serial.
type Network struct {
	options Options
	host    Host
	bridge  *bridge
	// notReady says what was missing from the host at the last check, or is empty.
	notReady atomic.Pointer[string]
	// uncheckedPorts says that a pod with host ports has come since the last repair. Under legacy
	// iptables, a reload that drops just that pod's rules would otherwise look like no change.
	uncheckedPorts atomic.Bool
	repairPeriod   time.Duration
}

// Open changes nothing on the host outside the state folder.
func Open(options Options, host Host) (*Network, error) {
	n := &Network{options: options.withDefaults(), host: host, bridge: newBridge(host, options.MaxPods), repairPeriod: repairPeriod}
	dir := attachmentsDir(host.StateDir)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		// This is a state file that was being written when an agent died.
		if strings.HasPrefix(entry.Name(), ".") {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	if err != nil {
		return nil, err
	}
	if options.Routes {
		n.bridge.loadPeers()
	}
	n.checkHost()
	return n, nil
}

// Run follows the plugins and their configuration, and maintains the bridge and the firewall, until ctx ends.
func (n *Network) Run(ctx context.Context) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { n.maintain(ctx) })
	n.followFolders(ctx)
	return nil
}

// checkHost checks the plugins and their configuration, and reports whether the answer of Problem has changed.
func (n *Network) checkHost() bool {
	err := n.options.Check()
	if !n.options.Bridge {
		_, err = n.options.clusterConfig()
	}
	var message string
	if err != nil {
		message = err.Error()
	}
	old := n.notReady.Swap(&message)
	return old == nil || *old != message
}

// Problem is nil when pods can be attached.
func (n *Network) Problem() *provider.Problem {
	message := *n.notReady.Load()
	if message == "" && n.options.Bridge {
		if _, err := ParsePodCIDRs(n.host.PodCIDRs()); err != nil {
			message = err.Error()
		}
	}
	if message == "" {
		return nil
	}
	return &provider.Problem{Reason: "KubeletNotReady", Message: message}
}

// Lost reports whether any of a pod's addresses is known to lie outside the Node's
// ranges. That is never known of an add-on's network, which may have ranges of its own.
func (n *Network) Lost(ips []string) bool {
	if !n.options.Bridge {
		return false
	}
	cidrs, unknown := ParsePodCIDRs(n.host.PodCIDRs())
	return unknown == nil && slices.ContainsFunc(ips, func(text string) bool {
		ip, err := netip.ParseAddr(text)
		return err == nil && !slices.ContainsFunc(cidrs, func(cidr netip.Prefix) bool { return cidr.Contains(ip) })
	})
}

// Reset detaches every pod, and removes the bridge and the rules if this state folder ever had them.
func (n *Network) Reset(ctx context.Context) error {
	uids, err := n.attachedPods()
	failures := []error{err}
	for _, uid := range uids {
		if err := n.Detach(ctx, uid, ""); !errors.Is(err, errDamaged) {
			failures = append(failures, err)
		}
	}
	return errors.Join(append(failures, n.bridge.remove(ctx), n.releaseKubeletChains(ctx))...)
}
