//go:build linux

package network

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
	cnitypes "github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/utils"
	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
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
// most one of each family, IPv4 first. It undoes any earlier attachment of the pod,
// whose addresses the pod keeps on the bridge.
func (n *Network) Attach(ctx context.Context, pod *v1.Pod, netns string) ([]string, error) {
	path, err := n.statePath(pod.UID)
	if err != nil {
		return nil, err
	}
	if ips, err := n.reattach(ctx, pod, netns, path); ips != nil || err != nil {
		return ips, err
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
	ips, err := n.add(ctx, state, state.Config, path)
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
		defer cancel()
		if err := n.Detach(ctx, pod.UID, netns); err != nil {
			n.host.Log.Warn("cannot undo a failed network set-up yet", "uid", pod.UID, "error", err)
		}
		return nil, fmt.Errorf("failed to set up network %q: %w", state.Config.Name, err)
	}
	if n.options.Bridge {
		n.bridge.syncReservations(ips)
	}
	return ips, nil
}

// add saves the state, and then runs the plugins of config.
func (n *Network) add(ctx context.Context, state *attachmentState, config cniConfig, path string) ([]string, error) {
	list, err := config.list()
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
	if len(state.Arguments.Ports) > 0 {
		n.uncheckedPorts.Store(true)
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
	return errors.Join(os.RemoveAll(n.bridge.privatePool(uid)), os.Remove(path))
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

const (
	stateSuffix = ".json"

	namespaceArg, nameArg = "K8S_POD_NAMESPACE", "K8S_POD_NAME"
)

// attachmentState holds all that the DEL of one pod needs. It is on disk from before ADD until after DEL.
type attachmentState struct {
	UID       types.UID  `json:"uid"`
	Netns     string     `json:"netns"`
	Config    cniConfig  `json:"config"`
	Arguments pluginArgs `json:"arguments"`
}

func (r *attachmentState) runtimeConf(netns string) *libcni.RuntimeConf {
	return &libcni.RuntimeConf{
		ContainerID: string(r.UID),
		NetNS:       netns,
		IfName:      podInterface,
		Args: [][2]string{
			{"IgnoreUnknown", "1"},
			{namespaceArg, r.Arguments.Namespace},
			{nameArg, r.Arguments.Name},
			{"K8S_POD_INFRA_CONTAINER_ID", string(r.UID)},
			{"K8S_POD_UID", string(r.UID)},
		},
		CapabilityArgs: r.Arguments.capabilities(),
	}
}

func attachmentsDir(stateDir string) string { return filepath.Join(stateDir, "attachments") }

// attachedPods lists the pods that have a saved state.
func (n *Network) attachedPods() (uids []types.UID, err error) {
	entries, err := os.ReadDir(attachmentsDir(n.host.StateDir))
	for _, entry := range entries {
		if uid, ok := strings.CutSuffix(entry.Name(), stateSuffix); ok && utils.ValidateContainerID(uid) == nil {
			uids = append(uids, types.UID(uid))
		}
	}
	return uids, err
}

func (n *Network) statePath(uid types.UID) (string, error) {
	if err := utils.ValidateContainerID(string(uid)); err != nil {
		return "", fmt.Errorf("pod UID %q: %w", uid, err)
	}
	return filepath.Join(attachmentsDir(n.host.StateDir), string(uid)+stateSuffix), nil
}

// readState fails only for a file that is damaged.
func readState(file *os.File, uid types.UID) (*attachmentState, error) {
	var state attachmentState
	if err := json.NewDecoder(file).Decode(&state); err != nil {
		return nil, err
	}
	if state.UID != uid {
		return nil, fmt.Errorf("it names the pod %q", state.UID)
	}
	_, err := state.Config.list()
	return &state, err
}

func (r *attachmentState) write(path string) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	if err := renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(filepath.Dir(path))); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// lockState opens a state file once no plugin works on it. One that an earlier
// agent or a repair started may still do so, and would undo a DEL that ran before it ended.
func (n *Network) lockState(ctx context.Context, path string) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
		return file, nil
	}
	n.host.Log.Info("waiting for a CNI plugin that still works on the pod", "path", path)
	locked := make(chan error, 1)
	go func() { locked <- unix.Flock(int(file.Fd()), unix.LOCK_EX) }()
	abandon := func() {
		<-locked
		file.Close()
	}
	select {
	case err := <-locked:
		if err != nil {
			return nil, errors.Join(fmt.Errorf("lock %s: %w", path, err), file.Close())
		}
		return file, nil
	case <-ctx.Done():
		go abandon()
		return nil, fmt.Errorf("wait for a CNI plugin that an earlier agent or a repair started: %w", context.Cause(ctx))
	case <-time.After(pluginTimeout):
		go abandon()
		n.host.Log.Warn("a CNI plugin that an earlier agent started has not ended; going on without it", "path", path)
		return os.Open(path)
	}
}

// unlock also takes the lock from any daemon that a plugin has left behind.
func unlock(file *os.File) {
	_ = unix.Flock(int(file.Fd()), unix.LOCK_UN)
	file.Close()
}

// errDamaged is returned once for a pod, so that it gets an event. The retry succeeds.
var errDamaged = errors.New("the pod's network record was damaged")

// detachDamaged undoes what it can of an attachment whose state cannot be read, and moves the file out of the way.
func (n *Network) detachDamaged(ctx context.Context, file *os.File, uid types.UID, netns string, damage error) error {
	state, err := n.reconstruct(uid)
	if err == nil {
		err = n.del(ctx, file, state, netns)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	outcome := "its network was torn down without it"
	if err != nil {
		outcome = "its address may stay taken: " + err.Error()
	}
	aside := filepath.Join(n.host.StateDir, "damaged", filepath.Base(file.Name()))
	if err := errors.Join(os.MkdirAll(filepath.Dir(aside), 0o700), os.RemoveAll(aside), os.Rename(file.Name(), aside)); err != nil {
		return err
	}
	return fmt.Errorf("%w (%w), and is now %s; %s", errDamaged, damage, aside, outcome)
}

// reconstruct makes up a lost state from what libcni has kept of the ADD, or else from the current configuration.
func (n *Network) reconstruct(uid types.UID) (state *attachmentState, err error) {
	// portmap removes all the rules of a pod, but only if it is told of some port.
	state = &attachmentState{UID: uid, Arguments: pluginArgs{Ports: []portMapping{{HostPort: 1, ContainerPort: 1, Protocol: "tcp"}}}}
	cached, _ := n.cni(nil).GetCachedAttachments(string(uid))
	for _, attachment := range cached {
		list, err := libcni.NetworkConfFromBytes(attachment.Config)
		if err != nil {
			continue
		}
		state.Config, state.Netns = configOf(list), attachment.NetNS
		for _, arg := range attachment.CniArgs {
			switch arg[0] {
			case namespaceArg:
				state.Arguments.Namespace = arg[1]
			case nameArg:
				state.Arguments.Name = arg[1]
			}
		}
		return state, nil
	}
	if !n.options.Bridge {
		state.Config, err = n.options.clusterConfig()
		return state, err
	}
	cidrs, err := ParsePodCIDRs(n.host.PodCIDRs())
	if err != nil {
		return nil, err
	}
	state.Config, err = bridgeConfig(cidrs, ethernetMTU, n.bridge.dataDir, state.Arguments)
	return state, err
}
