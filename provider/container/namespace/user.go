//go:build linux

package namespace

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/container/userns"
	"github.com/vkubelet/vkubelet/provider/supervisor/sysctls"
)

// User is the path of the user namespace's pin.
func (s Set) User() string { return filepath.Join(string(s), "user") }

// rootsDir is outside the state directory, which is closed to a pod's root. An OCI runtime opens a
// container's root file system from inside the user namespace, and some builds of crun its volumes too.
const rootsDir = "/run/vkubelet-userns"

// Roots is the folder for all that is mounted in the containers of the user namespace.
// Like Network, it is named after the Set. The caller deletes it.
func (s Set) Roots() string {
	id := sha256.Sum256([]byte(s))
	return fmt.Sprintf("%s/%x", rootsDir, id[:16])
}

// MakeRoots makes that folder, and lets nobody but the pod's root pass through it.
func (s Set) MakeRoots(ids userns.Range) error {
	if err := os.MkdirAll(s.Roots(), 0o700); err != nil {
		return err
	}
	if err := os.Chown(s.Roots(), 0, ids.Root()); err != nil {
		return err
	}
	return errors.Join(os.Chmod(rootsDir, 0o711), os.Chmod(s.Roots(), 0o710))
}

// IDs asks the kernel for the range of the pod's user namespace. It is zero if there is none.
func (s Set) IDs() (userns.Range, error) {
	if !Pinned(s.User()) {
		return 0, nil
	}
	// Only a process inside could show the map. But the root of a user namespace
	// owns the files in /proc of the network namespaces that belong to it.
	var stat unix.Stat_t
	err := inside(s.ownedNetwork(), func() error { return unix.Stat("/proc/thread-self/net/dev", &stat) })
	if err != nil && !Pinned(s.User()) {
		return 0, nil // The pod has just been removed.
	}
	return userns.Range(stat.Uid), err
}

// ownedNetwork is a second pin of the network namespace, as anybody may delete the one in netnsDir.
func (s Set) ownedNetwork() string { return filepath.Join(string(s), "owned", "net") }

// createOwned makes a user namespace, and the pod's other namespaces as its property. The user
// namespace is pinned last. Without it all are made anew, as none can be added from outside.
func (s Set) createOwned(spec Spec) error {
	if !spec.Network || !spec.IPC {
		return errors.New("a pod with a user namespace cannot share the host's network or IPC")
	}
	if Pinned(s.User()) && Pinned(s.Network()) {
		return nil
	}
	if err := errors.Join(s.Remove(), os.MkdirAll(netnsDir, 0o755), os.MkdirAll(filepath.Dir(s.ownedNetwork()), 0o700)); err != nil {
		return err
	}
	return withUserNamespace(spec.IDs, unix.CLONE_NEWNET|unix.CLONE_NEWIPC|unix.CLONE_NEWUTS, func(dir string) error {
		for _, pin := range []string{s.Network(), s.ownedNetwork(), s.IPC(), s.UTS()} {
			if err := pinFrom(dir, pin); err != nil {
				return err
			}
		}
		if err := errors.Join(inside(s.UTS(), spec.setHostname), inside(s.Network(), setLoopbackUp)); err != nil {
			return err
		}
		return pinFrom(dir, s.User())
	})
}

// pinFrom pins one of the namespaces in a process's folder of them.
func pinFrom(dir, pin string) error {
	if err := os.WriteFile(pin, nil, 0o600); err != nil {
		return err
	}
	if err := unix.Mount(filepath.Join(dir, filepath.Base(threadNamespace(pin))), pin, "", unix.MS_BIND, ""); err != nil {
		return &fs.PathError{Op: "mount", Path: pin, Err: err}
	}
	return nil
}

// CheckUsers says why the kernel cannot run pods in user namespaces.
func CheckUsers() error {
	err := withUserNamespace(userns.Size, 0, func(dir string) error { return userns.CheckKernel(filepath.Join(dir, "user")) })
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.ENOMEM) {
		return nil // That may pass, and a pod's start reports it if it does not.
	}
	return err
}

// withUserNamespace calls use with the /proc folder of a new user namespace and of the others
// that are asked for. A process with threads cannot make one, so a child does. It is traced,
// which stops it before its first instruction.
func withUserNamespace(ids userns.Range, others uintptr, use func(dir string) error) error {
	// Both the tracing and Pdeathsig are tied to the forking thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	mapping := []syscall.SysProcIDMap{{HostID: ids.Root(), Size: userns.Size}}
	child, err := os.StartProcess("/proc/self/exe", []string{"vkubelet-userns"}, &os.ProcAttr{
		Env: []string{},
		Sys: &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWUSER, UidMappings: mapping, GidMappings: mapping, GidMappingsEnableSetgroups: true,
			// These come after the mapping, or their files in /proc and /sys would belong to the host's root.
			Unshareflags: others,
			Ptrace:       true, Pdeathsig: syscall.SIGKILL,
		},
	})
	if errors.Is(err, unix.ENOSPC) {
		return errors.New("the kernel allows no more namespaces: raise the sysctl user.max_user_namespaces")
	} else if err != nil {
		return fmt.Errorf("the kernel did not start a traced process in a new user namespace: %w", err)
	}
	defer func() {
		_ = child.Kill()
		// The first report may be of the stop.
		var status unix.WaitStatus
		for {
			if _, err := unix.Wait4(child.Pid, &status, 0, nil); !errors.Is(err, unix.EINTR) && (err != nil || !status.Stopped()) {
				break
			}
		}
		_ = child.Release()
	}()
	return use(filepath.Join("/proc", strconv.Itoa(child.Pid), "ns"))
}

// writeOwnedSysctl has the effect of a write by the pod's root. The thread must be locked.
func writeOwnedSysctl(ids userns.Range, name, value string) error {
	if name == "net.ipv4.ping_group_range" {
		value = hostGroupRange(ids, value)
	}
	err := sysctls.Write(name, value)
	if !errors.Is(err, fs.ErrPermission) {
		return err
	}
	// Newer kernels leave those of an IPC namespace to its own root alone.
	if err := setThreadUser(ids.Root()); err != nil {
		return err
	}
	return errors.Join(sysctls.Write(name, value), setThreadUser(0))
}

// hostGroupRange translates two group IDs, which the kernel reads as the writer's. A range
// ends with the pod's last group. The kernel judges text that is no range.
func hostGroupRange(ids userns.Range, value string) string {
	fields := strings.Fields(value)
	if len(fields) != 2 {
		return value
	}
	low, lowErr := strconv.ParseUint(fields[0], 10, 32)
	high, highErr := strconv.ParseUint(fields[1], 10, 32)
	if lowErr != nil || highErr != nil {
		return value
	}
	if high = min(high, userns.Size-1); low > high {
		return "1 0" // the kernel's way to say nobody
	}
	return fmt.Sprintf("%d %d", uint64(ids)+low, uint64(ids)+high)
}

// setThreadUser sets the effective user of the calling thread, where the library would set that of all.
func setThreadUser(uid int) error {
	const unchanged = ^uintptr(0)
	call := uintptr(unix.SYS_SETRESUID)
	if runtime.GOARCH == "arm" || runtime.GOARCH == "386" {
		call = 208 // setresuid32, as their first one takes 16 bits
	}
	if _, _, errno := unix.RawSyscall(call, unchanged, uintptr(uid), unchanged); errno != 0 {
		return os.NewSyscallError("setresuid", errno)
	}
	return nil
}
