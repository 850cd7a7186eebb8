package keeper

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	getTermios, setTermios = unix.TIOCGETA, unix.TIOCSETA

	hasSubreaper  = false
	descriptorDir = "/dev/fd"
)

// executable names the binary's file, which after an upgrade is the new version.
func executable() (string, error) { return os.Executable() }

func nameProcess()           {}
func becomeSubreaper() error { return nil }
func setThreadUmask(int)     {}

// Only OCI runtimes need these two, and macOS has none.
func dieWithParent(*syscall.SysProcAttr) {}
func openSlave(int) (*os.File, error)    { return nil, errors.ErrUnsupported }

// BootID tells this boot of the machine from every other.
func BootID() (string, error) { return unix.Sysctl("kern.bootsessionuuid") }

func shortAlias(dir string) (alias string, release func(), err error) {
	// The user's own temporary folder has a long path too.
	private, err := os.MkdirTemp("/tmp", "vkubelet")
	if err != nil {
		return "", nil, err
	}
	alias, release = filepath.Join(private, "keeper"), func() { _ = os.RemoveAll(private) }
	if err := os.Symlink(dir, alias); err != nil {
		release()
		return "", nil, err
	}
	return alias, release, nil
}

// confineThread clears the calling thread's signal mask. macOS cannot deny new privileges.
func confineThread(bool) error {
	const setMask = 3
	var none uint32
	if _, _, errno := syscall.RawSyscall(syscall.SYS___PTHREAD_SIGMASK, setMask, uintptr(unsafe.Pointer(&none)), 0); errno != 0 {
		return os.NewSyscallError("clear the signal mask", errno)
	}
	return nil
}

// macOS lists all processes in one call, and has no cheaper way to find the new ones.
func markForks() forkMark                                       { return forkMark{} }
func listProcessesBetween(_, _ forkMark) ([]processInfo, error) { return listProcesses() }

func listProcesses() ([]processInfo, error) {
	procs, err := unix.SysctlKinfoProcSlice("kern.proc.all")
	all := make([]processInfo, len(procs))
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

// lookUpProcess returns ESRCH if there is no such process.
func lookUpProcess(pid int) (processInfo, error) {
	proc, err := kinfo(pid)
	if err != nil {
		return processInfo{}, err
	}
	return describe(proc), nil
}

func describe(proc *unix.KinfoProc) processInfo {
	const zombieState = 5
	pid := int(proc.Proc.P_pid)
	session, _ := unix.Getsid(pid)
	return processInfo{
		identity: identity{PID: pid, Start: uint64(proc.Proc.P_starttime.Nano())},
		parent:   int(proc.Eproc.Ppid),
		session:  session,
		zombie:   proc.Proc.P_stat == zombieState,
	}
}

// environment also holds the process's arguments, which the kernel keeps with
// it. It is empty if the process has ended or is not ours to read.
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

// exitWatch waits for a process that is not a child.
type exitWatch struct {
	kqueue int
}

func watchExit(pid int) (*exitWatch, error) {
	kqueue, err := unix.Kqueue()
	if err != nil {
		return nil, os.NewSyscallError("kqueue", err)
	}
	watch := &exitWatch{kqueue: kqueue}
	if _, err := unix.Kevent(kqueue, []unix.Kevent_t{{
		Ident: uint64(pid), Filter: unix.EVFILT_PROC, Flags: unix.EV_ADD, Fflags: unix.NOTE_EXIT | unix.NOTE_EXITSTATUS,
	}}, nil, nil); err != nil {
		watch.close()
		return nil, os.NewSyscallError("kevent", err)
	}
	return watch, nil
}

func (w *exitWatch) close() { _ = unix.Close(w.kqueue) }

func (w *exitWatch) wait() ending {
	events := make([]unix.Kevent_t, 1)
	for {
		n, err := unix.Kevent(w.kqueue, nil, events, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil || n == 0 || events[0].Fflags&unix.NOTE_EXITSTATUS == 0:
			return ending{lost: true}
		default:
			return ending{code: ExitCode(syscall.WaitStatus(events[0].Data))}
		}
	}
}
