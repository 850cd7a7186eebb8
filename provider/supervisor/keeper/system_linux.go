package keeper

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	getTermios, setTermios = unix.TCGETS, unix.TCSETS

	hasSubreaper  = true
	descriptorDir = "/proc/self/fd"
)

// executable names the running binary, even if its file was replaced or deleted.
func executable() (string, error) { return "/proc/self/exe", nil }

// nameProcess replaces "exe", which is what top would show.
func nameProcess() { _ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0) }

// BootID tells this boot of the machine from every other.
func BootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id)), err
}

func shortAlias(dir string) (alias string, release func(), err error) {
	file, err := os.Open(dir)
	if err != nil {
		return "", nil, err
	}
	return fmt.Sprintf("%s/%d", descriptorDir, file.Fd()), func() { closeFiles(file) }, nil
}

// becomeSubreaper makes orphaned descendants this process's children. It outlasts exec.
func becomeSubreaper() error {
	return os.NewSyscallError("become a subreaper", unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
}

// dieWithParent ties a child to the thread that forks it. No thread of the keeper ends before the keeper does.
func dieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGKILL }

// openSlave opens the other end of a terminal whose name is in another mount namespace.
func openSlave(master int) (*os.File, error) {
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
	if errno != 0 {
		return nil, os.NewSyscallError("open the terminal's other end", errno)
	}
	return os.NewFile(fd, "terminal"), nil
}

// confineThread sets, for good, what a command inherits from the calling thread.
func confineThread(noNewPrivileges bool) error {
	// Kernels that refuse this have no ambient capabilities.
	_ = unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)
	if noNewPrivileges {
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return os.NewSyscallError("set no_new_privs", err)
		}
	}
	return os.NewSyscallError("clear the signal mask", unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{}, nil))
}

// setThreadUmask leaves the other threads' mask alone, or does nothing where
// seccomp forbids that.
func setThreadUmask(mask int) {
	if unix.Unshare(unix.CLONE_FS) == nil {
		unix.Umask(mask)
	}
}

func markForks() (mark forkMark) {
	load, _ := os.ReadFile("/proc/loadavg")
	counters, _ := os.ReadFile("/proc/stat")
	_, forks, _ := bytes.Cut(counters, []byte("\nprocesses "))
	var other string
	_, loadErr := fmt.Sscan(string(load), &other, &other, &other, &other, &mark.lastPID)
	if _, err := fmt.Fscan(bytes.NewReader(forks), &mark.forks); err != nil || loadErr != nil {
		return forkMark{}
	}
	return mark
}

// maxPIDSpan is a quarter of the kernel's default range of PIDs. After more forks
// than that, the PIDs may have gone round.
const maxPIDSpan = 8192

// listProcessesBetween tries the PIDs that were given out between two marks, so
// that older processes cost nothing. Where that is not sure to do, it lists all.
func listProcessesBetween(from, to forkMark) ([]processInfo, error) {
	span := to.lastPID - from.lastPID
	if from.lastPID == 0 || span <= 0 || span > maxPIDSpan || to.forks-from.forks > maxPIDSpan {
		return listProcesses()
	}
	var found []processInfo
	for pid := from.lastPID + 1; pid <= to.lastPID; pid++ {
		// This also leaves out threads, which /proc would show as processes.
		if errors.Is(unix.Tgkill(pid, pid, 0), unix.ESRCH) {
			continue
		}
		if info, err := lookUpProcess(pid); err == nil {
			found = append(found, info)
		}
	}
	return found, nil
}

func listProcesses() ([]processInfo, error) {
	procs, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	all := make([]processInfo, 0, len(procs))
	for _, proc := range procs {
		if info, err := describe(proc); err == nil {
			all = append(all, info)
		}
	}
	return all, nil
}

// lookUpProcess returns ESRCH if there is no such process.
func lookUpProcess(pid int) (info processInfo, err error) {
	proc, err := procfs.NewProc(pid)
	if err == nil {
		info, err = describe(proc)
	}
	if errors.Is(err, fs.ErrNotExist) {
		err = syscall.ESRCH
	}
	return info, err
}

func describe(proc procfs.Proc) (processInfo, error) {
	const forkNoExec = 0x40
	stat, err := proc.Stat()
	return processInfo{
		identity:   identity{PID: proc.PID, Start: stat.Starttime},
		parent:     stat.PPID,
		session:    stat.Session,
		forkedOnly: stat.Flags&forkNoExec != 0,
		// A process whose first thread has ended shows as a zombie while the others run.
		zombie: (stat.State == "Z" || stat.State == "X") && stat.NumThreads <= 1,
	}, err
}

func realUID(pid int) (uint32, error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return 0, err
	}
	status, err := proc.NewStatus()
	return uint32(status.UIDs[0]), err
}

// reapTimeout bounds the wait for an orphan's new parent to reap it.
const reapTimeout = 5 * time.Second

// exitWatch waits for a process that is not a child.
type exitWatch struct {
	pidfd *os.File
}

func watchExit(pid int) (*exitWatch, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	pidfd, err := pollable(fd, "pidfd")
	return &exitWatch{pidfd: pidfd}, err
}

func (w *exitWatch) close() { closeFiles(w.pidfd) }

func (w *exitWatch) wait() ending {
	end := ending{lost: true}
	raw, err := w.pidfd.SyscallConn()
	if err != nil {
		return end
	}
	_ = raw.Read(func(fd uintptr) bool {
		for {
			ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return ready > 0
			}
		}
	})
	// From Linux 6.15 the status can be had, but only once the process is reaped.
	_ = w.pidfd.SetReadDeadline(time.Now().Add(reapTimeout))
	_ = raw.Read(func(fd uintptr) bool {
		info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
		if unix.IoctlPidfdInfo(int(fd), &info) != nil {
			return true
		}
		if info.Mask&unix.PIDFD_INFO_EXIT != 0 {
			end = ending{code: ExitCode(syscall.WaitStatus(info.Exit_code))}
		}
		return !end.lost
	})
	return end
}
