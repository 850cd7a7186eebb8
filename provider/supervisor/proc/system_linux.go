package proc

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// HasSubreaper says whether BecomeSubreaper has any effect on this system.
const HasSubreaper = true

// Executable names the running binary, even if its file was replaced or deleted.
func Executable() (string, error) { return "/proc/self/exe", nil }

// SetName names the process after its first argument. Tools such as top would otherwise show "exe".
func SetName() { _ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0) }

// BecomeSubreaper makes orphaned descendants this process's children. It outlasts exec.
func BecomeSubreaper() error {
	return os.NewSyscallError("become a subreaper", unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
}

// DieWithParent has a child killed when the thread that forks it ends.
func DieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGKILL }

// ForbidDumps keeps Secrets out of a core dump, which a core handler takes
// whatever the limit. It lasts until exec. A process may still use its own
// /proc/self/exe and /proc/self/fd, but unless it is root, write no file there.
func ForbidDumps() error {
	return os.NewSyscallError("forbid core dumps", unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}

// SetParentDeathSignal sets the signal that the process gets when its parent ends. It is
// a setting of the calling thread, and zero clears it.
func SetParentDeathSignal(sig syscall.Signal) error {
	return os.NewSyscallError("set the parent-death signal", unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(sig), 0, 0, 0))
}

// prepareThread permanently sets what a command inherits from the calling thread.
func prepareThread(noNewPrivileges bool) error {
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

// BootID returns an ID that differs for each boot of the machine.
func BootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id)), err
}

// MarkForks returns a mark that precedes every process created from now on.
func MarkForks() (mark ForkMark) {
	load, _ := os.ReadFile("/proc/loadavg")
	counters, _ := os.ReadFile("/proc/stat")
	_, forks, _ := bytes.Cut(counters, []byte("\nprocesses "))
	var other string
	_, loadErr := fmt.Sscan(string(load), &other, &other, &other, &other, &mark.lastPID)
	if _, err := fmt.Fscan(bytes.NewReader(forks), &mark.forks); err != nil || loadErr != nil {
		return ForkMark{}
	}
	return mark
}

// maxPIDSpan is a quarter of the kernel's default range of PIDs. After more forks
// than that, the PIDs may have wrapped around.
const maxPIDSpan = 8192

// listBetween tries only the PIDs that were assigned between two marks, so that older processes
// cost nothing. It lists all processes if the PIDs may have wrapped around.
func listBetween(from, to ForkMark) ([]Info, error) {
	span := to.lastPID - from.lastPID
	if from.lastPID == 0 || span <= 0 || span > maxPIDSpan || to.forks-from.forks > maxPIDSpan {
		return List()
	}
	var found []Info
	for pid := from.lastPID + 1; pid <= to.lastPID; pid++ {
		// This also leaves out threads, which /proc would show as processes.
		if errors.Is(unix.Tgkill(pid, pid, 0), unix.ESRCH) {
			continue
		}
		if info, err := Lookup(pid); err == nil {
			found = append(found, info)
		}
	}
	return found, nil
}

// List returns every process.
func List() ([]Info, error) {
	procs, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	all := make([]Info, 0, len(procs))
	for _, proc := range procs {
		if info, err := describe(proc); err == nil {
			all = append(all, info)
		}
	}
	return all, nil
}

// Lookup returns one process, or ESRCH if there is none with that PID.
func Lookup(pid int) (info Info, err error) {
	proc, err := procfs.NewProc(pid)
	if err == nil {
		info, err = describe(proc)
	}
	if errors.Is(err, fs.ErrNotExist) {
		err = syscall.ESRCH
	}
	return info, err
}

func describe(proc procfs.Proc) (Info, error) {
	const forkNoExec = 0x40
	stat, err := proc.Stat()
	return Info{
		Identity:   Identity{PID: proc.PID, Start: stat.Starttime},
		Parent:     stat.PPID,
		Session:    stat.Session,
		forkedOnly: stat.Flags&forkNoExec != 0,
		// A process whose first thread has ended shows as a zombie while the others run.
		Zombie: (stat.State == "Z" || stat.State == "X") && stat.NumThreads <= 1,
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

// ExitWatch waits for a process that is not a child.
type ExitWatch struct {
	pidfd *os.File
}

// WatchExit starts to watch a process. The caller closes the watch.
func WatchExit(pid int) (*ExitWatch, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	pidfd, err := procio.Pollable(fd, "pidfd")
	return &ExitWatch{pidfd: pidfd}, err
}

// Close releases the watch.
func (w *ExitWatch) Close() { procio.Close(w.pidfd) }

// Wait returns once the process has ended.
func (w *ExitWatch) Wait() Exit {
	end := Exit{Lost: true}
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
	// From Linux 6.15 the exit status is available, but only once the process is reaped.
	_ = w.pidfd.SetReadDeadline(time.Now().Add(reapTimeout))
	_ = raw.Read(func(fd uintptr) bool {
		info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
		if unix.IoctlPidfdInfo(int(fd), &info) != nil {
			return true
		}
		if info.Mask&unix.PIDFD_INFO_EXIT != 0 {
			end = Exit{Code: ExitCode(syscall.WaitStatus(info.Exit_code))}
		}
		return !end.Lost
	})
	return end
}

const (
	// execveTimeout bounds the wait for a process to finish loading a program.
	execveTimeout = 2 * time.Second
	// maxEmptyReads is for a process that made its own environment unreadable.
	maxEmptyReads = 20
)

// environment returns a process's variables, or none if it has ended or may not be read. Linux
// shows none during execve, so that is waited out.
func environment(pid int) []string {
	process := fmt.Sprint("/proc/", pid)
	dir := process
	deadline := time.Now().Add(execveTimeout)
	for emptyReads := 0; emptyReads < maxEmptyReads && time.Now().Before(deadline); {
		data, err := readAtOnce(dir + "/environ")
		if len(data) > 0 {
			return strings.Split(strings.TrimSuffix(string(data), "\x00"), "\x00")
		}
		if errors.Is(err, fs.ErrPermission) {
			return nil
		}
		switch memory := readMemoryLayout(dir); {
		case !memory.exists && memory.threads > 1:
			// This thread has ended, and the others have the memory.
			if threads, _ := filepath.Glob(process + "/task/*"); len(threads) > 0 {
				dir = threads[len(threads)-1]
			}
			emptyReads++
		case !memory.exists && dir != process:
			// A thread that calls execve takes the first one's place.
			dir = process
		case !memory.exists, memory.loaded && !memory.hasEnvironment:
			return nil
		case memory.loaded:
			emptyReads++
		default:
			time.Sleep(time.Millisecond)
		}
	}
	return nil
}

// readAtOnce takes a whole file in one read, which an execve cannot cut short as it can a series.
func readAtOnce(path string) ([]byte, error) {
	fd, err := OpenFile(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }()
	for size := 4 << 10; ; size *= 8 {
		data := make([]byte, size)
		if n, err := unix.Pread(fd, data, 0); n < size {
			return data[:max(n, 0)], err
		}
	}
}

// memoryLayout is what a thread's stat file says of its memory.
type memoryLayout struct {
	// exists is false for a thread that has ended, or is the kernel's.
	exists bool
	// loaded is false until execve has put the environment in place.
	loaded         bool
	hasEnvironment bool
	threads        int
}

func readMemoryLayout(dir string) (layout memoryLayout) {
	// These count from the field after the name, which proc_pid_stat(5) numbers 3.
	const threads, size, startCode, envStart, envEnd = 20 - 3, 23 - 3, 26 - 3, 50 - 3, 51 - 3
	stat, _ := os.ReadFile(dir + "/stat")
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) <= envEnd {
		return layout
	}
	layout = memoryLayout{exists: fields[size] != "0", loaded: fields[startCode] != "0", hasEnvironment: fields[envStart] != fields[envEnd]}
	layout.threads, _ = strconv.Atoi(fields[threads])
	return layout
}

// OpenFile opens a file in /proc that exposes a process's memory, such as /proc/7/environ. In a
// container, root lacks the CAP_SYS_PTRACE that this takes for another user's process, so it opens
// the file as that user.
func OpenFile(path string) (fd int, err error) {
	open := func() (int, error) { return unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0) }
	fd, err = open()
	var owner unix.Stat_t
	if !errors.Is(err, unix.EACCES) || os.Geteuid() != 0 || unix.Stat(filepath.Dir(path), &owner) != nil || owner.Uid == 0 {
		return fd, err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var onParentDeath int32
	_, _, _ = unix.Syscall(unix.SYS_PRCTL, unix.PR_GET_PDEATHSIG, uintptr(unsafe.Pointer(&onParentDeath)), 0)
	// These calls report no failure. The second open would.
	_ = unix.Setfsgid(int(owner.Gid))
	_ = unix.Setfsuid(int(owner.Uid))
	fd, err = open()
	_ = unix.Setfsuid(0)
	_ = unix.Setfsgid(os.Getegid())
	// A change of user resets both of these settings.
	_ = ForbidDumps()
	_ = SetParentDeathSignal(unix.Signal(onParentDeath))
	return fd, err
}

func onFirstThread() bool { return unix.Gettid() == os.Getpid() }
