//go:build linux

package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/containernetworking/cni/libcni"
	cnitypes "github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/container/namespace"
)

const (
	podInterface = "eth0"

	pluginTimeout = 2 * time.Minute
	// rollbackTimeout is short because the agent may be stopping. A later Detach does the rest.
	rollbackTimeout = 10 * time.Second
)

// Attach connects the pod's network namespace and returns its addresses, at
// most one of each family, IPv4 first. It undoes any earlier attachment of the pod.
func (n *Network) Attach(ctx context.Context, pod *v1.Pod, netns string) ([]string, error) {
	path, err := n.statePath(pod.UID)
	if err != nil {
		return nil, err
	}
	if err := n.Detach(ctx, pod.UID, netns); err != nil {
		return nil, err
	}
	state := &attachmentState{UID: pod.UID, Netns: netns}
	if state.Arguments, err = pluginArgsOf(pod); err != nil {
		return nil, err
	}
	if n.options.Bridge {
		state.Config, err = n.bridge.configFor(ctx, state.Arguments)
	} else {
		state.Config, err = n.options.clusterConfig()
	}
	if err != nil {
		return nil, err
	}
	ips, err := n.add(ctx, state, path)
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
		defer cancel()
		if err := n.Detach(ctx, pod.UID, netns); err != nil {
			n.host.Log.Warn("cannot undo a failed network set-up yet", "uid", pod.UID, "error", err)
		}
		return nil, fmt.Errorf("failed to set up network %q: %w", state.Config.Name, err)
	}
	if len(state.Arguments.Ports) > 0 {
		n.uncheckedPorts.Store(true)
	}
	return ips, nil
}

func (n *Network) add(ctx context.Context, state *attachmentState, path string) ([]string, error) {
	list, err := state.Config.list()
	if err != nil {
		return nil, err
	}
	// A saved state that names a missing plugin could not be undone.
	if err := n.options.findPluginsOf(list); err != nil {
		return nil, err
	}
	if err := state.write(path); err != nil {
		return nil, err
	}
	lock, err := n.lockState(ctx, path)
	if err != nil {
		return nil, err
	}
	defer unlock(lock)
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	result, err := n.cni(lock).AddNetworkList(ctx, list, state.runtimeConf(state.Netns))
	if err != nil {
		return nil, err
	}
	return podIPs(result)
}

// Addresses returns what Attach did, or nothing if the pod is not attached or its result is damaged.
func (n *Network) Addresses(uid types.UID) []string {
	if all := cachedAddresses(n.host.StateDir, uid); len(all) > 0 {
		return all[0]
	}
	return nil
}

// cachedAddresses returns those of each ADD of the pod whose result libcni has kept. An empty uid stands for all pods.
func cachedAddresses(stateDir string, uid types.UID) (all [][]string) {
	cni := libcni.NewCNIConfigWithCacheDir(nil, stateDir, nil)
	attachments, _ := cni.GetCachedAttachments(string(uid))
	for _, attachment := range attachments {
		list, err := libcni.NetworkConfFromBytes(attachment.Config)
		if err != nil {
			continue
		}
		result, _ := cni.GetNetworkListCachedResult(list, &libcni.RuntimeConf{ContainerID: attachment.ContainerID, IfName: podInterface})
		if result != nil {
			ips, _ := podIPs(result) // A damaged result has none.
			all = append(all, ips)
		}
	}
	return all
}

// Detach undoes Attach, however far it came, with the configuration that it used.
// An empty netns stands for the one given to Attach.
func (n *Network) Detach(ctx context.Context, uid types.UID, netns string) error {
	path, err := n.statePath(uid)
	if err != nil {
		return err
	}
	lock, err := n.lockState(ctx, path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unlock(lock)
	state, damage := readState(lock, uid)
	if damage != nil {
		return n.detachDamaged(ctx, lock, uid, netns, damage)
	}
	if err := n.del(ctx, lock, state, netns); err != nil {
		return fmt.Errorf("failed to tear down the pod's network, as recorded in %s: %w", path, err)
	}
	return os.Remove(path)
}

func (n *Network) del(ctx context.Context, file *os.File, state *attachmentState, netns string) error {
	list, err := state.Config.list()
	if err != nil {
		return err
	}
	// Plugins take an empty path for a namespace that is gone, but fail on a bare file.
	if netns = cmp.Or(netns, state.Netns); !namespace.Pinned(netns) {
		netns = ""
	}
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	cni, call := n.cni(file), state.runtimeConf(netns)
	result, _ := cni.GetNetworkListCachedResult(list, call)
	if result != nil && netns != "" && state.Config.Name == bridgeNetwork && deleteVeth(result) {
		call.NetNS = ""
	}
	err = cni.DelNetworkList(ctx, list, call)
	if result != nil {
		return err
	}
	// ADD never finished. If a faulty configuration stopped it, DEL fails for the same
	// reason, which must not block the pod once the configuration has been corrected.
	if err != nil && ctx.Err() == nil && n.delWithCurrentConfig(ctx, cni, state.Config, call) {
		n.host.Log.Warn("undid a failed network set-up with the configuration that replaced its own", "uid", state.UID, "error", err)
		err = nil
	}
	n.bridge.freeOwnerlessAddresses(ctx)
	return err
}

func (n *Network) delWithCurrentConfig(ctx context.Context, cni libcni.CNI, saved cniConfig, call *libcni.RuntimeConf) bool {
	if n.options.Bridge {
		return saved.Name != bridgeNetwork
	}
	conf, err := n.options.clusterConfig()
	if err != nil {
		return false
	}
	list, err := conf.list()
	return err == nil && cni.DelNetworkList(ctx, list, call) == nil
}

func (n *Network) cni(lock *os.File) libcni.CNI {
	return libcni.NewCNIConfigWithCacheDir(n.options.BinDirs, n.host.StateDir, &pluginRunner{lock: lock})
}

func podIPs(raw cnitypes.Result) ([]string, error) {
	result, err := current.NewResultFromResult(raw)
	if err != nil {
		return nil, err
	}
	var v4, v6 string
	for _, ip := range result.IPs {
		if i := ip.Interface; i != nil && *i >= 0 && *i < len(result.Interfaces) && result.Interfaces[*i].Name != podInterface {
			continue
		}
		if ip.Address.IP.To4() != nil {
			v4 = cmp.Or(v4, ip.Address.IP.String())
		} else {
			v6 = cmp.Or(v6, ip.Address.IP.String())
		}
	}
	if v4 == "" && v6 == "" {
		return nil, errors.New("the plugins gave " + podInterface + " no address")
	}
	return slices.DeleteFunc([]string{v4, v6}, func(ip string) bool { return ip == "" }), nil
}
