//go:build linux

package namespace

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
)

// netnsDir is where add-ons such as Istio and Multus look for pods' network namespaces.
const netnsDir = "/run/netns"

// Set is the folder of one pod's pins, on a tmpfs. The caller deletes it after Remove.
type Set string

// Spec says which namespaces a pod has of its own.
type Spec struct {
	// Network brings a UTS namespace with it.
	Network, IPC bool
	Hostname     string
}

// Network is the path of the network namespace's pin. Its name has containerd's form,
// and follows from the folder: it needs no record, and no two agents share one.
func (s Set) Network() string {
	// A pod that an earlier release started has it in the folder.
	if pin := filepath.Join(string(s), "net"); Pinned(pin) {
		return pin
	}
	id := sha256.Sum256([]byte(s))
	return fmt.Sprintf("%s/cni-%x-%x-%x-%x-%x", netnsDir, id[:4], id[4:6], id[6:8], id[8:10], id[10:16])
}

// UTS is the path of the UTS namespace's pin.
func (s Set) UTS() string { return filepath.Join(string(s), "uts") }

// IPC is the path of the IPC namespace's pin.
func (s Set) IPC() string { return filepath.Join(string(s), "ipc") }
