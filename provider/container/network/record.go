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
	recordSuffix = ".json"

	namespaceArg, nameArg = "K8S_POD_NAMESPACE", "K8S_POD_NAME"
)

// record holds all that DEL needs. It is on disk from before ADD until after DEL.
type record struct {
	UID       types.UID `json:"uid"`
	Netns     string    `json:"netns"`
	Config    config    `json:"config"`
	Arguments arguments `json:"arguments"`
}

func (r *record) runtimeConf(netns string) *libcni.RuntimeConf {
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

func recordsIn(stateDir string) string { return filepath.Join(stateDir, "attachments") }

func (n *Network) records() string { return recordsIn(n.host.StateDir) }

// recorded lists the pods that have a record.
func (n *Network) recorded() (uids []types.UID, err error) {
	entries, err := os.ReadDir(n.records())
	for _, entry := range entries {
		if uid, ok := strings.CutSuffix(entry.Name(), recordSuffix); ok && utils.ValidateContainerID(uid) == nil {
			uids = append(uids, types.UID(uid))
		}
	}
	return uids, err
}

func (n *Network) recordPath(uid types.UID) (string, error) {
	if err := utils.ValidateContainerID(string(uid)); err != nil {
		return "", fmt.Errorf("pod UID %q: %w", uid, err)
	}
	return filepath.Join(n.records(), string(uid)+recordSuffix), nil
}

// readRecord fails only for a record that is damaged.
func readRecord(file *os.File, uid types.UID) (*record, error) {
	var rec record
	if err := json.NewDecoder(file).Decode(&rec); err != nil {
		return nil, err
	}
	if rec.UID != uid {
		return nil, fmt.Errorf("it names the pod %q", rec.UID)
	}
	_, err := rec.Config.list()
	return &rec, err
}

func (r *record) write(path string) error {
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

// lockRecord opens a record once no plugin works on it. One that an earlier
// agent or a repair started may still do so, and would undo a DEL that ran before it ended.
func (n *Network) lockRecord(ctx context.Context, path string) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
		return file, nil
	}
	n.host.Log.Info("waiting for a CNI plugin that still works on the pod", "record", path)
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
		n.host.Log.Warn("a CNI plugin that an earlier agent started has not ended; going on without it", "record", path)
		return os.Open(path)
	}
}

// unlock also takes the lock from any daemon that a plugin has left behind.
func unlock(file *os.File) {
	_ = unix.Flock(int(file.Fd()), unix.LOCK_UN)
	file.Close()
}
