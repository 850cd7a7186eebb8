// Package namespace makes a pod's namespaces and pins them with bind mounts,
// so that no process has to hold them.
package namespace

import "path/filepath"

// Set is the folder of one pod's pins, on a tmpfs. The caller unmounts and deletes it.
type Set string

// Spec says which namespaces a pod has of its own.
type Spec struct {
	// Network brings a UTS namespace with it.
	Network, IPC bool
	Hostname     string
}

// Network is the path of the network namespace's pin.
func (s Set) Network() string { return filepath.Join(string(s), "net") }

// UTS is the path of the UTS namespace's pin.
func (s Set) UTS() string { return filepath.Join(string(s), "uts") }

// IPC is the path of the IPC namespace's pin.
func (s Set) IPC() string { return filepath.Join(string(s), "ipc") }
