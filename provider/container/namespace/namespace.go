//go:build linux

package namespace

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// netnsDir is where add-ons such as Istio and Multus look for pods' network namespaces.
const netnsDir = "/run/netns"

// Set is the folder, on a tmpfs, of the bind mounts that pin one pod's namespaces.
// The caller deletes it after Remove.
type Set string

// Spec says which namespaces a pod has of its own.
type Spec struct {
	// Network also gives the pod a UTS namespace, with Hostname.
	Network, IPC bool
	Hostname     string
}

// Network is the path of the network namespace's pin. Its name has containerd's form,
// and follows from the folder: it need not be saved, and no two agents share one.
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

// Create makes the namespaces that are not pinned yet, and keeps those that are.
func (s Set) Create(spec Spec) error {
	if err := os.MkdirAll(string(s), 0o700); err != nil {
		return err
	}
	if spec.IPC {
		if err := pin(s.IPC(), unix.CLONE_NEWIPC, func() error { return nil }); err != nil {
			return err
		}
	}
	if !spec.Network {
		return nil
	}
	setHostname := func() error { return os.NewSyscallError("sethostname", unix.Sethostname([]byte(spec.Hostname))) }
	if err := pin(s.UTS(), unix.CLONE_NEWUTS, setHostname); err != nil {
		return err
	}
	if err := os.MkdirAll(netnsDir, 0o755); err != nil {
		return err
	}
	return pin(s.Network(), unix.CLONE_NEWNET, setLoopbackUp)
}

// Remove undoes Create, however far it came.
func (s Set) Remove() error {
	return errors.Join(unpin(s.Network()), unpin(s.UTS()), unpin(s.IPC()))
}

func unpin(path string) error {
	for Pinned(path) {
		if err := unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
			return &fs.PathError{Op: "unmount", Path: path, Err: err}
		}
	}
	// `ip netns add` mounts netnsDir over itself. Where /run is not shared, that hides
	// a copy of the pin which nothing can unmount, and which must not block the pod's removal.
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.EBUSY) {
		return err
	}
	return nil
}

// pin mounts last, so that a namespace that is pinned is also prepared.
func pin(path string, kind int, prepare func() error) error {
	if Pinned(path) {
		return nil
	}
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	err := onLockedThread(path, func() error {
		if err := unix.Unshare(kind); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		if err := prepare(); err != nil {
			return err
		}
		return os.NewSyscallError("mount", unix.Mount(threadNamespace(path), path, "", unix.MS_BIND, ""))
	})
	if err != nil {
		return fmt.Errorf("create the namespace %s: %w", path, err)
	}
	return nil
}

func setLoopbackUp() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return os.NewSyscallError("bring lo up", unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request))
}
