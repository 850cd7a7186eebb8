package confine

import (
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/seccomp"
)

// Requests of ioctl that x/sys does not name.
const (
	fioSetOwn      = 0x8901
	fsIocFsSetAttr = 0x401c5820
	btrfsRequests  = 0x9400
)

// filterRules are tried in order, and what none of them covers is allowed.
func filterRules(method Method) []seccomp.Rule {
	list := []seccomp.Rule{
		// A namespace of its own would let the process give any file a path of its choice.
		seccomp.IfSet(unix.SYS_UNSHARE, 0, unix.CLONE_NEWUSER, seccomp.Fail(unix.EPERM)),
		seccomp.IfSet(unix.SYS_CLONE, 0, unix.CLONE_NEWUSER, seccomp.Fail(unix.EPERM)),
		seccomp.Always(unix.SYS_SETNS, seccomp.Fail(unix.EPERM)),
		// Once the broker has gone, a listener of the process's own would get its calls.
		seccomp.IfSet(unix.SYS_SECCOMP, 1, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, seccomp.Fail(unix.EBUSY)),
		// The filter cannot see what these are asked to do. Callers fall back to older calls.
		seccomp.Always(unix.SYS_CLONE3, seccomp.Fail(unix.ENOSYS)),
		seccomp.Always(unix.SYS_IO_URING_SETUP, seccomp.Fail(unix.ENOSYS)),
		// These would expose the user's keyrings.
		seccomp.Always(unix.SYS_KEYCTL, seccomp.Fail(unix.ENOSYS)),
		seccomp.Always(unix.SYS_ADD_KEY, seccomp.Fail(unix.ENOSYS)),
		seccomp.Always(unix.SYS_REQUEST_KEY, seccomp.Fail(unix.ENOSYS)),
		// These inject input into a terminal, or direct SIGIO at a PID that the filter cannot read.
		seccomp.IfEqual(unix.SYS_IOCTL, 1, unix.TIOCSTI, seccomp.Fail(unix.EPERM)),
		seccomp.IfEqual(unix.SYS_IOCTL, 1, fioSetOwn, seccomp.Fail(unix.EPERM)),
		seccomp.IfEqual(unix.SYS_IOCTL, 1, unix.SIOCSPGRP, seccomp.Fail(unix.EPERM)),
		// The broker could no longer read the caller's arguments. This succeeds and does nothing.
		seccomp.IfEqual(unix.SYS_PRCTL, 0, unix.PR_SET_DUMPABLE, seccomp.Fail(0)),
		// This is frequent and harmless: Go preempts with SIGURG, which others ignore.
		seccomp.IfEqual(unix.SYS_TGKILL, 2, uint32(unix.SIGURG), seccomp.Allow),
	}
	// Zero means the caller, or its group.
	for _, call := range append(callsOnAProcess(), unix.SYS_KILL) {
		list = append(list, seccomp.IfEqual(call, 0, 0, seccomp.Allow))
	}
	for _, call := range fcntlCalls() {
		list = append(list, seccomp.IfEqual(call, 1, unix.F_SETOWN_EX, seccomp.Fail(unix.EPERM)), seccomp.IfEqual(call, 1, unix.F_SETOWN, seccomp.Notify))
	}
	for call := range handlers(method) {
		if !slices.Contains(fcntlCalls(), call) {
			list = append(list, seccomp.Always(call, seccomp.Notify))
		}
	}
	if method == Namespaces {
		// The user's other groups still count, but would all be listed as the one that root's
		// files seem to have. rsync would then try to give that group to its copies, and fail.
		return append(list, seccomp.Always(getgroupsCall, seccomp.Fail(0)))
	}
	// The user's terminals are in reach, and one can be made to send any signal to its foreground.
	for _, call := range fcntlCalls() {
		list = append(list, seccomp.IfEqual(call, 1, unix.F_SETSIG, seccomp.Fail(unix.EPERM)))
	}
	// An extended attribute may be an ACL. Programs cope with a file system that has none.
	for _, call := range []int{
		unix.SYS_SETXATTR, unix.SYS_LSETXATTR, unix.SYS_FSETXATTR, unix.SYS_REMOVEXATTR, unix.SYS_LREMOVEXATTR, unix.SYS_FREMOVEXATTR,
	} {
		list = append(list, seccomp.Always(call, seccomp.Fail(unix.EOPNOTSUPP)))
	}
	for _, request := range []uint32{unix.FS_IOC_SETFLAGS, fsIocFsSetAttr, unix.FS_IOC_ENABLE_VERITY} {
		list = append(list, seccomp.IfEqual(unix.SYS_IOCTL, 1, request, seccomp.Fail(unix.EOPNOTSUPP)))
	}
	// Landlock does not see these make, copy, lock or remove a subvolume of btrfs.
	for _, number := range []uint32{1, 14, 15, 23, 24, 26, 63} {
		list = append(list, seccomp.Rule{
			Call: unix.SYS_IOCTL, Verdict: seccomp.Fail(unix.EPERM), Arg: 1, Mask: math.MaxUint16, Value: btrfsRequests | number,
		})
	}
	for _, call := range obsoleteCalls() {
		list = append(list, seccomp.Always(call, seccomp.Fail(unix.ENOSYS)))
	}
	return list
}

func loadFilter(method Method) (listener int, err error) {
	flags := uintptr(unix.SECCOMP_FILTER_FLAG_NEW_LISTENER)
	if canHoldSignals() {
		flags |= unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	}
	return seccomp.Load(filterRules(method), flags)
}

// canHoldSignals reports whether signals can be kept from a call that the broker has
// received, as from Linux 5.19. The kernel checks the flags before it reads the filter.
func canHoldSignals() bool {
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, 0)
	return errno == unix.EFAULT
}
