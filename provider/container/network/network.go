//go:build linux

package network

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/fsnotify/fsnotify"
	"k8s.io/apimachinery/pkg/util/wait"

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

const (
	// settleDelay turns the many writes of an installation into few checks.
	settleDelay = 50 * time.Millisecond
	// rewatchDelay paces the checks while the host has no inotify watch to spare.
	rewatchDelay = 10 * time.Second
)

// followFolders checks the host again whenever the plugins or their configuration change, until ctx ends.
func (n *Network) followFolders(ctx context.Context) {
	dirs := slices.Clone(n.options.BinDirs)
	if !n.options.Bridge {
		dirs = append(dirs, string(n.options.ConfDir))
	}
	for i, dir := range dirs {
		dirs[i] = filepath.Clean(dir)
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := n.watch(ctx, dirs); err != nil {
			n.host.Log.Warn("cannot watch the CNI folders; check the fs.inotify limits", "error", err)
			n.checkHostAndNotify()
		}
	}, rewatchDelay)
}

func (n *Network) checkHostAndNotify() {
	if n.checkHost() {
		n.host.Changed()
	}
}

func (n *Network) watch(ctx context.Context, dirs []string) error {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return err
	}
	defer watcher.Close()
	due := time.After(0)
	for {
		select {
		case <-ctx.Done():
			return nil
		case err := <-watcher.Errors:
			return err
		case event := <-watcher.Events:
			if due == nil && slices.ContainsFunc(dirs, func(dir string) bool { return concerns(event.Name, dir) }) {
				due = time.After(settleDelay)
			}
		case <-due:
			due = nil
			for _, dir := range dirs {
				if err := watchPathTo(watcher, dir); err != nil {
					return err
				}
			}
			n.checkHostAndNotify()
		}
	}
}

// concerns reports whether path is in dir or on the way to it.
func concerns(path, dir string) bool {
	path = filepath.Clean(path)
	return filepath.Dir(path) == dir || strings.HasPrefix(dir+"/", path+"/")
}

// watchPathTo watches dir, or else the folder in which the next step to it will appear.
func watchPathTo(watcher *fsnotify.Watcher, dir string) error {
	absent := func(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) }
	if err := watcher.Add(dir); !absent(err) || filepath.Dir(dir) == dir {
		return err
	}
	if err := watchPathTo(watcher, filepath.Dir(dir)); err != nil {
		return err
	}
	// It may have appeared before its parent was watched.
	if err := watcher.Add(dir); !absent(err) {
		return err
	}
	return nil
}
