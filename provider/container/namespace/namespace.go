//go:build linux

package namespace

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"

	"github.com/vkubelet/vkubelet/provider/container/userns"
	"github.com/vkubelet/vkubelet/provider/supervisor/sysctls"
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
	// IDs, unless zero, gives the pod a user namespace that owns the others.
	IDs userns.Range
}

func (s Spec) setHostname() error {
	return os.NewSyscallError("sethostname", unix.Sethostname([]byte(s.Hostname)))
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
	if spec.IDs != 0 {
		return s.createOwned(spec)
	}
	if spec.IPC {
		if err := pin(s.IPC(), unix.CLONE_NEWIPC, func() error { return nil }); err != nil {
			return err
		}
	}
	if !spec.Network {
		return nil
	}
	if err := pin(s.UTS(), unix.CLONE_NEWUTS, spec.setHostname); err != nil {
		return err
	}
	if err := os.MkdirAll(netnsDir, 0o755); err != nil {
		return err
	}
	return pin(s.Network(), unix.CLONE_NEWNET, setLoopbackUp)
}

// Remove undoes Create, however far it came.
func (s Set) Remove() error {
	// The user namespace goes first, as its pin says that the others are there.
	if err := unpin(s.User()); err != nil {
		return err
	}
	return errors.Join(unpin(s.ownedNetwork()), unpin(s.Network()), unpin(s.UTS()), unpin(s.IPC()))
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

// setLoopbackUp relies on the loopback link having index 1 in every network namespace.
func setLoopbackUp() error {
	return os.NewSyscallError("bring lo up", netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}))
}

// SetMTU sets that of a link in a pinned network namespace, if the link is there.
func SetMTU(pin, name string, mtu int) error {
	return inside(pin, func() error {
		link, err := netlink.LinkByName(name)
		if errors.As(err, new(netlink.LinkNotFoundError)) {
			return nil
		}
		if err != nil {
			return err
		}
		return netlink.LinkSetMTU(link, mtu)
	})
}

// Pinned reports whether a namespace is mounted at path. A crash or an unmount leaves a bare file there.
func Pinned(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && stat.Type == unix.NSFS_MAGIC
}

// threadNamespace is the calling thread's namespace of the pin's kind. Pins in a Set's folder are named as in /proc.
func threadNamespace(pin string) string {
	if filepath.Dir(pin) == netnsDir {
		return "/proc/thread-self/ns/net"
	}
	return "/proc/thread-self/ns/" + filepath.Base(pin)
}

// inside runs work on a thread that has joined the pinned namespace.
func inside(pin string, work func() error) error {
	return onLockedThread(pin, func() error {
		target, err := os.Open(pin)
		if err != nil {
			return err
		}
		defer target.Close()
		if err := unix.Setns(int(target.Fd()), 0); err != nil {
			return fmt.Errorf("enter the namespace %s: %w", pin, err)
		}
		return work()
	})
}

// onLockedThread runs work, which may move its thread to another namespace of the
// pin's kind, and moves the thread back.
func onLockedThread(pin string, work func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread stands for the process in /proc. While it is
			// held here, the second attempt cannot land on it.
			defer runtime.UnlockOSThread()
			done <- onLockedThread(pin, work)
			return
		}
		original, err := os.Open(threadNamespace(pin))
		if err != nil {
			runtime.UnlockOSThread()
			done <- err
			return
		}
		defer original.Close()
		err = work()
		if returnErr := unix.Setns(int(original.Fd()), 0); returnErr != nil {
			// A thread that is still locked ends with its goroutine.
			done <- errors.Join(err, fmt.Errorf("leave the namespace %s: %w", pin, returnErr))
			return
		}
		runtime.UnlockOSThread()
		done <- err
	}()
	return <-done
}

// Dial connects to a port on the pod's loopback, over IPv4 or else IPv6. It returns a *net.TCPConn.
func (s Set) Dial(ctx context.Context, port int32) (io.ReadWriteCloser, error) {
	var conn net.Conn
	err := inside(s.Network(), func() error {
		// Given one literal address, a Dialer opens its socket on the calling thread.
		var dialer net.Dialer
		var err4, err6 error
		if conn, err4 = dialer.DialContext(ctx, "tcp4", fmt.Sprintf("127.0.0.1:%d", port)); err4 == nil {
			return nil
		}
		if conn, err6 = dialer.DialContext(ctx, "tcp6", fmt.Sprintf("[::1]:%d", port)); err6 == nil {
			return nil
		}
		return fmt.Errorf("%w; %w", err4, err6)
	})
	if err != nil {
		if conn != nil {
			conn.Close()
		}
		return nil, fmt.Errorf("connect to port %d inside the pod: %w", port, err)
	}
	return conn, nil
}

// SetSysctls sets each in turn, inside the pod's own namespaces only.
func (s Set) SetSysctls(all []v1.Sysctl) error {
	ids, err := s.IDs()
	if err != nil {
		return err
	}
	for _, asked := range all {
		if err := s.setSysctl(ids, sysctl.NormalizeName(asked.Name), asked.Value); err != nil {
			return fmt.Errorf("set sysctl %q to %q: %w", asked.Name, asked.Value, err)
		}
	}
	return nil
}

func (s Set) setSysctl(ids userns.Range, name, value string) error {
	var pin string
	switch kind, _, _ := sysctl.GetNamespace(name); kind {
	case sysctl.NetNamespace:
		pin = s.Network()
	case sysctl.IPCNamespace:
		pin = s.IPC()
	case sysctl.UTSNamespace:
		pin = s.UTS()
	}
	if !Pinned(pin) {
		return errors.New("it is not in a namespace of the pod's own")
	}
	if ids != 0 {
		return inside(pin, func() error { return writeOwnedSysctl(ids, name, value) })
	}
	return inside(pin, func() error { return sysctls.Write(name, value) })
}
