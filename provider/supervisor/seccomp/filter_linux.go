package seccomp

import (
	"fmt"
	"math"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Verdict is what the filter does with a system call.
type Verdict uint32

const (
	// Allow runs the call.
	Allow Verdict = unix.SECCOMP_RET_ALLOW
	// Notify hands the call to the filter's listener.
	Notify Verdict = unix.SECCOMP_RET_USER_NOTIF
)

// Fail skips the call and returns the error. With zero, the call seems to succeed.
func Fail(errno unix.Errno) Verdict { return unix.SECCOMP_RET_ERRNO | Verdict(errno) }

// Rule applies to a system call whose argument, under the mask, has the value.
// With no mask it applies whatever the arguments.
type Rule struct {
	Call        int
	Verdict     Verdict
	Arg         int
	Mask, Value uint32
}

// Always is a Rule for any arguments.
func Always(call int, v Verdict) Rule { return Rule{Call: call, Verdict: v} }

// IfEqual is a Rule for one value of an argument.
func IfEqual(call, arg int, value uint32, v Verdict) Rule {
	return Rule{call, v, arg, math.MaxUint32, value}
}

// IfSet is a Rule for an argument that has all of the bits.
func IfSet(call, arg int, bits uint32, v Verdict) Rule {
	return Rule{call, v, arg, bits, bits}
}

// Offsets in the kernel's struct seccomp_data. An argument's low half comes first.
const (
	callOffset = 0
	archOffset = 4
	argsOffset = 16
)

// Calls from firstNewCall on are newer than our rules, and look as if the kernel
// lacked them. Those of the x32 ABI lie there too; ARM's private ones are exempt.
const (
	firstNewCall                   = unix.SYS_FCHMODAT2
	firstARMPrivate, endARMPrivate = 0xf0000, 0xf0800
)

// auditArch is zero on architectures whose system calls have not been reviewed.
func auditArch() uint32 {
	switch runtime.GOARCH {
	case "amd64":
		return unix.AUDIT_ARCH_X86_64
	case "arm64":
		return unix.AUDIT_ARCH_AARCH64
	case "arm":
		return unix.AUDIT_ARCH_ARM
	default:
		return 0
	}
}

func compile(rules []Rule) ([]bpf.RawInstruction, error) {
	loadCall := bpf.LoadAbsolute{Off: callOffset, Size: 4}
	program := []bpf.Instruction{
		bpf.LoadAbsolute{Off: archOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: auditArch(), SkipTrue: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_KILL_PROCESS},
		loadCall,
		bpf.JumpIf{Cond: bpf.JumpLessThan, Val: firstNewCall, SkipTrue: 3},
		bpf.JumpIf{Cond: bpf.JumpLessThan, Val: firstARMPrivate, SkipTrue: 1},
		bpf.JumpIf{Cond: bpf.JumpLessThan, Val: endARMPrivate, SkipTrue: 1},
		bpf.RetConstant{Val: uint32(Fail(unix.ENOSYS))},
	}
	for _, r := range rules {
		body := []bpf.Instruction{bpf.RetConstant{Val: uint32(r.Verdict)}}
		if r.Mask != 0 {
			body = []bpf.Instruction{
				bpf.LoadAbsolute{Off: uint32(argsOffset + 8*r.Arg), Size: 4},
				bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: r.Mask},
				bpf.JumpIf{Cond: bpf.JumpEqual, Val: r.Value, SkipFalse: 1},
				body[0],
				loadCall,
			}
		}
		program = append(program, bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(r.Call), SkipFalse: uint8(len(body))})
		program = append(program, body...)
	}
	return bpf.Assemble(append(program, bpf.RetConstant{Val: uint32(Allow)}))
}

// Load gives the calling thread a filter that tries the rules in order, and allows what none of
// them covers. A call of another architecture kills the process. The flags are those of
// seccomp(2), and may ask for a listener.
func Load(rules []Rule, flags uintptr) (listener int, err error) {
	if auditArch() == 0 {
		return 0, fmt.Errorf("there is no seccomp filter for %s", runtime.GOARCH)
	}
	program, err := compile(rules)
	if err != nil {
		return 0, err
	}
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: (*unix.SockFilter)(unsafe.Pointer(&program[0]))}
	// Without SPEC_ALLOW, older kernels turn on Spectre mitigations that slow the process down.
	flags |= unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&filter)))
	if errno != 0 {
		return 0, os.NewSyscallError("load the seccomp filter", errno)
	}
	return int(fd), nil
}
