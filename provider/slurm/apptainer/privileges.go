//go:build linux

package apptainer

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/moby/sys/capability"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/seccomp"
)

// privileges are what a container's processes may do. Its methods change the calling thread for good.
type privileges struct {
	// Capabilities has a bit for each.
	Capabilities uint64
	Root         bool
	// RuntimeDefault says that the container asks for that seccomp profile.
	RuntimeDefault bool
}

func newPrivileges(security v1.SecurityContext, uid uint32) privileges {
	p := privileges{Root: uid == 0}
	p.RuntimeDefault = security.SeccompProfile != nil && security.SeccompProfile.Type == v1.SeccompProfileTypeRuntimeDefault
	granted := containerspec.Capabilities(security, containerspec.DefaultCapabilities())
	for _, known := range capability.ListKnown() {
		if slices.Contains(granted, containerspec.CapabilityName(known.String())) {
			p.Capabilities |= 1 << known
		}
	}
	return p
}

func (p privileges) has(number int) bool { return p.Capabilities&(1<<number) != 0 }

// limitCapabilities leaves root the granted ones, and any other user none.
func (p privileges) limitCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return os.NewSyscallError("capget", err)
	}
	// The exec step of another user has none to begin with, and no_new_privs keeps it from gaining any.
	if sets[0].Permitted == 0 {
		return nil
	}
	for number := range 64 {
		if p.has(number) {
			continue
		}
		// EINVAL says that the kernel has no such capability.
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(number), 0, 0, 0); err != nil && !errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("drop capability %d: %w", number, err)
		}
	}
	sets = [2]unix.CapUserData{}
	if p.Root {
		// The default capabilities all lie in the lower half.
		sets[0] = unix.CapUserData{Effective: uint32(p.Capabilities), Permitted: uint32(p.Capabilities)}
	}
	return os.NewSyscallError("capset", unix.Capset(&header, &sets[0]))
}

// filterCalls sets no_new_privs and the seccomp filter, and leaves the job's session keyring.
func (p privileges) filterCalls() error {
	// This fails if the user's quota of keys is used up. The filter keeps the keys out of reach anyway.
	_, _ = unix.KeyctlInt(unix.KEYCTL_JOIN_SESSION_KEYRING, 0, 0, 0, 0)
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return os.NewSyscallError("set no_new_privs", err)
	}
	// To the kernel a container is the user, whose keyrings may hold Kerberos tickets.
	rules := answer(unix.ENOSYS, unix.SYS_KEYCTL, unix.SYS_ADD_KEY, unix.SYS_REQUEST_KEY)
	if p.Root && p.has(unix.CAP_CHOWN) {
		// No other UID exists, so a change of owner would fail. It is not needed either: each
		// container finds that the files are its own.
		rules = append(rules, answer(0, chownCalls()...)...)
	}
	if p.Root && p.has(unix.CAP_SETGID) {
		// The kernel refuses this in such a user namespace, and su, sshd and the like call it even to stay root.
		// A change of UID or GID still fails, so no program is led to think that it has given up root.
		rules = append(rules, answer(0, unix.SYS_SETGROUPS)...)
	}
	if p.RuntimeDefault {
		rules = append(rules, runtimeDefault()...)
	}
	_, err := seccomp.Load(rules, 0)
	return err
}

// runtimeDefault refuses the calls that containerd's default profile does, and that would work
// without a capability. setns is left for an exec's nsenter: it needs CAP_SYS_ADMIN.
func runtimeDefault() []seccomp.Rule {
	refuse := seccomp.Fail(unix.EPERM)
	return slices.Concat(
		[]seccomp.Rule{
			seccomp.IfSet(unix.SYS_CLONE, 0, unix.CLONE_NEWUSER, refuse),
			seccomp.IfEqual(unix.SYS_SOCKET, 0, unix.AF_VSOCK, refuse),
			seccomp.IfEqual(unix.SYS_SOCKET, 0, unix.AF_ALG, refuse),
		},
		// The filter cannot read this one's flags. Callers fall back to clone.
		answer(unix.ENOSYS, unix.SYS_CLONE3),
		answer(unix.EPERM,
			unix.SYS_UNSHARE, unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN, unix.SYS_USERFAULTFD, unix.SYS_FANOTIFY_INIT,
			unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER,
			unix.SYS_KCMP, unix.SYS_PIDFD_GETFD, unix.SYS_PROCESS_MADVISE, unix.SYS_SYSLOG, unix.SYS_QUOTACTL, unix.SYS_QUOTACTL_FD,
			unix.SYS_MBIND, unix.SYS_SET_MEMPOLICY, unix.SYS_MIGRATE_PAGES, unix.SYS_MOVE_PAGES, unix.SYS_OPEN_TREE,
		),
	)
}

// answer makes rules under which the calls do nothing, and return the error.
func answer(errno unix.Errno, calls ...int) []seccomp.Rule {
	rules := make([]seccomp.Rule, len(calls))
	for i, call := range calls {
		rules[i] = seccomp.Always(call, seccomp.Fail(errno))
	}
	return rules
}
