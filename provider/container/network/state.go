//go:build linux

package network

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/utils"
	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"
)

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
