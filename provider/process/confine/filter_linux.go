package confine

import (
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// verdict is what the filter does with a system call.
type verdict uint32

const (
	allow  verdict = unix.SECCOMP_RET_ALLOW
	broker verdict = unix.SECCOMP_RET_USER_NOTIF
)

func fail(errno unix.Errno) verdict { return unix.SECCOMP_RET_ERRNO | verdict(errno) }

// filterRule applies to a system call whose argument, under the mask, has the value.
// With no mask it applies whatever the arguments.
type filterRule struct {
	call        int
	verdict     verdict
	arg         int
	mask, value uint32
}

func always(call int, v verdict) filterRule { return filterRule{call: call, verdict: v} }

func ifEqual(call, arg int, value uint32, v verdict) filterRule {
	return filterRule{call, v, arg, math.MaxUint32, value}
}

func ifSet(call, arg int, bits uint32, v verdict) filterRule {
	return filterRule{call, v, arg, bits, bits}
}

// Requests of ioctl that x/sys does not name.
const (
	fioSetOwn      = 0x8901
	fsIocFsSetAttr = 0x401c5820
	btrfsRequests  = 0x9400
)

// filterRules are tried in order, and what none of them covers is allowed.
func filterRules(method Method) []filterRule {
	list := []filterRule{
		// A namespace of its own would let the process give any file a path of its choice.
		ifSet(unix.SYS_UNSHARE, 0, unix.CLONE_NEWUSER, fail(unix.EPERM)),
		ifSet(unix.SYS_CLONE, 0, unix.CLONE_NEWUSER, fail(unix.EPERM)),
		always(unix.SYS_SETNS, fail(unix.EPERM)),
		// Once the broker has gone, a listener of the process's own would get its calls.
		ifSet(unix.SYS_SECCOMP, 1, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, fail(unix.EBUSY)),
		// The filter cannot see what these are asked to do. Callers fall back to older calls.
		always(unix.SYS_CLONE3, fail(unix.ENOSYS)),
		always(unix.SYS_IO_URING_SETUP, fail(unix.ENOSYS)),
		// These would expose the user's keyrings.
		always(unix.SYS_KEYCTL, fail(unix.ENOSYS)),
		always(unix.SYS_ADD_KEY, fail(unix.ENOSYS)),
		always(unix.SYS_REQUEST_KEY, fail(unix.ENOSYS)),
		// These inject input into a terminal, or direct SIGIO at a PID that the filter cannot read.
		ifEqual(unix.SYS_IOCTL, 1, unix.TIOCSTI, fail(unix.EPERM)),
		ifEqual(unix.SYS_IOCTL, 1, fioSetOwn, fail(unix.EPERM)),
		ifEqual(unix.SYS_IOCTL, 1, unix.SIOCSPGRP, fail(unix.EPERM)),
		// The broker could no longer read the caller's arguments. This succeeds and does nothing.
		ifEqual(unix.SYS_PRCTL, 0, unix.PR_SET_DUMPABLE, fail(0)),
		// This is frequent and harmless: Go preempts with SIGURG, which others ignore.
		ifEqual(unix.SYS_TGKILL, 2, uint32(unix.SIGURG), allow),
	}
	// Zero means the caller, or its group.
	for _, call := range append(callsOnAProcess(), unix.SYS_KILL) {
		list = append(list, ifEqual(call, 0, 0, allow))
	}
	for _, call := range fcntlCalls() {
		list = append(list, ifEqual(call, 1, unix.F_SETOWN_EX, fail(unix.EPERM)), ifEqual(call, 1, unix.F_SETOWN, broker))
	}
	for call := range handlers(method) {
		if !slices.Contains(fcntlCalls(), call) {
			list = append(list, always(call, broker))
		}
	}
	if method == Namespaces {
		// The user's other groups still count, but would all be listed as the one that root's
		// files seem to have. rsync would then try to give that group to its copies, and fail.
		return append(list, always(getgroupsCall, fail(0)))
	}
	// The user's terminals are in reach, and one can be made to send any signal to its foreground.
	for _, call := range fcntlCalls() {
		list = append(list, ifEqual(call, 1, unix.F_SETSIG, fail(unix.EPERM)))
	}
	// An extended attribute may be an ACL. Programs cope with a file system that has none.
	for _, call := range []int{
		unix.SYS_SETXATTR, unix.SYS_LSETXATTR, unix.SYS_FSETXATTR, unix.SYS_REMOVEXATTR, unix.SYS_LREMOVEXATTR, unix.SYS_FREMOVEXATTR,
	} {
		list = append(list, always(call, fail(unix.EOPNOTSUPP)))
	}
	for _, request := range []uint32{unix.FS_IOC_SETFLAGS, fsIocFsSetAttr, unix.FS_IOC_ENABLE_VERITY} {
		list = append(list, ifEqual(unix.SYS_IOCTL, 1, request, fail(unix.EOPNOTSUPP)))
	}
	// Landlock does not see these make, copy, lock or remove a subvolume of btrfs.
	for _, number := range []uint32{1, 14, 15, 23, 24, 26, 63} {
		list = append(list, filterRule{unix.SYS_IOCTL, fail(unix.EPERM), 1, math.MaxUint16, btrfsRequests | number})
	}
	for _, call := range obsoleteCalls() {
		list = append(list, always(call, fail(unix.ENOSYS)))
	}
	return list
}

// Offsets in the kernel's struct seccomp_data. An argument's low half comes first.
const (
	callOffset = 0
	archOffset = 4
	argsOffset = 16
)

// Calls from firstNewCall on are newer than these rules, and look as if the kernel
// lacked them. Those of the x32 ABI lie there too; ARM's private ones are exempt.
const (
	firstNewCall                   = unix.SYS_FCHMODAT2
	firstARMPrivate, endARMPrivate = 0xf0000, 0xf0800
)

func compile(list []filterRule) ([]bpf.RawInstruction, error) {
	loadCall := bpf.LoadAbsolute{Off: callOffset, Size: 4}
	program := []bpf.Instruction{
		bpf.LoadAbsolute{Off: archOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: auditArch, SkipTrue: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_KILL_PROCESS},
		loadCall,
		bpf.JumpIf{Cond: bpf.JumpLessThan, Val: firstNewCall, SkipTrue: 3},
		bpf.JumpIf{Cond: bpf.JumpLessThan, Val: firstARMPrivate, SkipTrue: 1},
		bpf.JumpIf{Cond: bpf.JumpLessThan, Val: endARMPrivate, SkipTrue: 1},
		bpf.RetConstant{Val: uint32(fail(unix.ENOSYS))},
	}
	for _, r := range list {
		body := []bpf.Instruction{bpf.RetConstant{Val: uint32(r.verdict)}}
		if r.mask != 0 {
			body = []bpf.Instruction{
				bpf.LoadAbsolute{Off: uint32(argsOffset + 8*r.arg), Size: 4},
				bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: r.mask},
				bpf.JumpIf{Cond: bpf.JumpEqual, Val: r.value, SkipFalse: 1},
				body[0],
				loadCall,
			}
		}
		program = append(program, bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(r.call), SkipFalse: uint8(len(body))})
		program = append(program, body...)
	}
	return bpf.Assemble(append(program, bpf.RetConstant{Val: uint32(allow)}))
}

func loadFilter(method Method) (listener int, err error) {
	if auditArch == 0 {
		return 0, fmt.Errorf("there is no seccomp filter for %s", runtime.GOARCH)
	}
	program, err := compile(filterRules(method))
	if err != nil {
		return 0, err
	}
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: (*unix.SockFilter)(unsafe.Pointer(&program[0]))}
	// Without SPEC_ALLOW, older kernels turn on Spectre mitigations that slow the process down.
	flags := uintptr(unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW)
	if canHoldSignals() {
		flags |= unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&filter)))
	if errno != 0 {
		return 0, os.NewSyscallError("load the seccomp filter", errno)
	}
	return int(fd), nil
}

// canHoldSignals reports whether signals can be kept from a call that the broker has
// received, as from Linux 5.19. The kernel checks the flags before it reads the filter.
func canHoldSignals() bool {
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, 0)
	return errno == unix.EFAULT
}
