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
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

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
	_, _ = unix.Setfsgid(int(owner.Gid)), unix.Setfsuid(int(owner.Uid))
	fd, err = open()
	_, _ = unix.Setfsuid(0), unix.Setfsgid(os.Getegid())
	// A change of user resets both.
	_, _ = ForbidDumps(), SetParentDeathSignal(unix.Signal(onParentDeath))
	return fd, err
}
