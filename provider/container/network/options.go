// Package network connects pods to the pod network through CNI plugins. For a cluster
// with no add-on it keeps a bridge, which package routes can connect to those of other nodes.
package network

import "log/slog"

// Options says where the pod network comes from.
type Options struct {
	// Bridge generates a network on the Node's pod CIDRs instead of reading ConfDir.
	Bridge bool
	// Routes says that the agent keeps routes to other nodes' pods. Without it, those of an earlier agent are withdrawn.
	Routes bool
	// MaxPods, if set, gets a warning where the bridge has fewer addresses.
	MaxPods int
	// BinDirs and ConfDir are the usual folders when empty.
	BinDirs []string
	ConfDir string
}

// Host is what a Network needs from the agent.
type Host struct {
	// StateDir is the Network's own folder, which outlasts a reboot.
	StateDir string
	// PodCIDRs returns the Node's, which may be none yet.
	PodCIDRs func() []string
	// Changed is called when the plugins or their configuration change what Problem returns.
	Changed func()
	Log     *slog.Logger
}
