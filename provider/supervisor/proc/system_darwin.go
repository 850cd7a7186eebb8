package proc

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// HasSubreaper says whether BecomeSubreaper has any effect on this system.
const HasSubreaper = false

// Executable names the binary's file, which after an upgrade is the new version.
func Executable() (string, error) { return os.Executable() }

// SetName does nothing on macOS.
func SetName() {}

// BecomeSubreaper does nothing on macOS.
func BecomeSubreaper() error { return nil }

// DieWithParent does nothing on macOS.
func DieWithParent(*syscall.SysProcAttr) {}

// ForbidDumps has nothing to do: macOS has no core handlers.
func ForbidDumps() error { return nil }

// SetParentDeathSignal does nothing on macOS.
func SetParentDeathSignal(syscall.Signal) error { return nil }

// prepareThread clears the calling thread's signal mask. macOS cannot deny new privileges.
func prepareThread(bool) error {
	const setMask = 3
	var none uint32
	if _, _, errno := syscall.RawSyscall(syscall.SYS___PTHREAD_SIGMASK, setMask, uintptr(unsafe.Pointer(&none)), 0); errno != 0 {
		return os.NewSyscallError("clear the signal mask", errno)
	}
	return nil
}

func setThreadUmask(int) {}

// BootID returns an ID that differs for each boot of the machine.
func BootID() (string, error) { return unix.Sysctl("kern.bootsessionuuid") }

// MarkForks returns a mark that precedes every process created from now on.
func MarkForks() ForkMark { return ForkMark{} }

// listBetween lists all processes, because macOS has no cheaper way to find the new ones.
func listBetween(_, _ ForkMark) ([]Info, error) { return List() }

// List returns every process.
func List() ([]Info, error) {
	procs, err := unix.SysctlKinfoProcSlice("kern.proc.all")
	all := make([]Info, len(procs))
	for i := range procs {
		all[i] = describe(&procs[i])
	}
	return all, err
}

func kinfo(pid int) (*unix.KinfoProc, error) {
	procs, err := unix.SysctlKinfoProcSlice("kern.proc.pid", pid)
	if err != nil {
		return nil, err
	} else if len(procs) == 0 {
		return nil, syscall.ESRCH
	}
	return &procs[0], nil
}

// Lookup returns one process, or ESRCH if there is none with that PID.
func Lookup(pid int) (Info, error) {
	proc, err := kinfo(pid)
	if err != nil {
		return Info{}, err
	}
	return describe(proc), nil
}

func describe(proc *unix.KinfoProc) Info {
	const zombieState = 5
	pid := int(proc.Proc.P_pid)
	session, _ := unix.Getsid(pid)
	return Info{
		Identity: Identity{PID: pid, Start: uint64(proc.Proc.P_starttime.Nano())},
		Parent:   int(proc.Eproc.Ppid),
		Session:  session,
		Zombie:   proc.Proc.P_stat == zombieState,
	}
}

// environment also returns the arguments. It is empty if the process has ended or may not be read.
func environment(pid int) []string {
	const argumentCountSize = 4
	raw, err := unix.SysctlRaw("kern.procargs2", pid)
	if err != nil || len(raw) < argumentCountSize {
		return nil
	}
	return strings.Split(string(raw[argumentCountSize:]), "\x00")
}

func realUID(pid int) (uint32, error) {
	proc, err := kinfo(pid)
	if err != nil {
		return 0, err
	}
	return proc.Eproc.Pcred.P_ruid, nil
}

// ExitWatch waits for a process that is not a child.
type ExitWatch struct {
	kqueue int
}

// WatchExit starts to watch a process. The caller closes the watch.
func WatchExit(pid int) (*ExitWatch, error) {
	kqueue, err := unix.Kqueue()
	if err != nil {
		return nil, os.NewSyscallError("kqueue", err)
	}
	watch := &ExitWatch{kqueue: kqueue}
	if _, err := unix.Kevent(kqueue, []unix.Kevent_t{{
		Ident: uint64(pid), Filter: unix.EVFILT_PROC, Flags: unix.EV_ADD, Fflags: unix.NOTE_EXIT | unix.NOTE_EXITSTATUS,
	}}, nil, nil); err != nil {
		watch.Close()
		return nil, os.NewSyscallError("kevent", err)
	}
	return watch, nil
}

// Close releases the watch.
func (w *ExitWatch) Close() { _ = unix.Close(w.kqueue) }

// Wait returns once the process has ended.
func (w *ExitWatch) Wait() Exit {
	events := make([]unix.Kevent_t, 1)
	for {
		n, err := unix.Kevent(w.kqueue, nil, events, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil || n == 0 || events[0].Fflags&unix.NOTE_EXITSTATUS == 0:
			return Exit{Lost: true}
		default:
			return Exit{Code: ExitCode(syscall.WaitStatus(events[0].Data))}
		}
	}
}

// onFirstThread is always false, as nothing here changes a thread on macOS.
func onFirstThread() bool { return false }
