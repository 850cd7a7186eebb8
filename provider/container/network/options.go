// Package network connects pods to the pod network through CNI plugins. For a cluster
// with no add-on it keeps a bridge, which package routes can connect to those of other nodes.
package network

import (
	"log/slog"

	"github.com/vkubelet/vkubelet/provider/setting"
)

// Options says where the pod network comes from.
type Options struct {
	Bridge  BridgeChoice     `env:"VKUBELET_POD_NETWORK" envDefault:"cni" oneof:"cni,bridge" doc:"cni waits for the cluster's network add-on, and runs only host-network pods until then; bridge makes a network of its own on the Node's pod CIDR."`
	BinDirs setting.PathList `env:"VKUBELET_CNI_BIN_DIR" default:"/opt/cni/bin, /usr/lib/cni and /usr/libexec/cni" allowed:"the path of a folder, or several joined by colons" doc:"Where the CNI plugins are."`
	ConfDir setting.Path     `env:"VKUBELET_CNI_CONF_DIR" envDefault:"/etc/cni/net.d" allowed:"the path of a folder" doc:"Where the network add-on puts its configuration."`

	// Routes says that the agent keeps routes to other nodes' pods. Without it, those of an earlier agent are withdrawn.
	Routes bool
	// MaxPods, if set, gets a warning where the bridge has fewer addresses.
	MaxPods int
}

// BridgeChoice is true, and is written "bridge", if the network is generated on the Node's pod
// CIDRs. It is false, and is written "cni", if it is read from ConfDir.
type BridgeChoice bool

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *BridgeChoice) UnmarshalText(text []byte) error {
	*b = string(text) == "bridge"
	return nil
}

func (b BridgeChoice) String() string {
	if b {
		return "bridge"
	}
	return "cni"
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
