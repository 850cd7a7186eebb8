package confine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// ioprioWhoProcess is IOPRIO_WHO_PROCESS. As with PRIO_PROCESS, the next value means a process group.
const ioprioWhoProcess = 1

// callsOnAProcess take its ID, or a thread's, as their first argument.
func callsOnAProcess() []int {
	return []int{
		unix.SYS_TKILL, unix.SYS_TGKILL, unix.SYS_RT_SIGQUEUEINFO, unix.SYS_RT_TGSIGQUEUEINFO, unix.SYS_PRLIMIT64,
		unix.SYS_SCHED_SETAFFINITY, unix.SYS_SCHED_SETATTR, unix.SYS_SCHED_SETPARAM, unix.SYS_SCHED_SETSCHEDULER,
	}
}

// processHandlers keep signals, limits and priorities among the pod's own processes.
func processHandlers() map[int]callHandler {
	all := map[int]callHandler{
		unix.SYS_KILL:              (*Broker).kill,
		unix.SYS_PIDFD_SEND_SIGNAL: (*Broker).signalByDescriptor,
		unix.SYS_SETPRIORITY:       func(b *Broker, c *seccompCall) error { return b.checkPriority(c, unix.PRIO_PROCESS) },
		unix.SYS_IOPRIO_SET:        func(b *Broker, c *seccompCall) error { return b.checkPriority(c, ioprioWhoProcess) },
	}
	for _, number := range callsOnAProcess() {
		all[number] = func(b *Broker, c *seccompCall) error { return b.checkProcess(c.intArg(0)) }
	}
	for _, number := range fcntlCalls() {
		all[number] = func(b *Broker, c *seccompCall) error { return b.checkProcessOrGroup(c.intArg(2)) }
	}
	return all
}

// kill lets the kernel send a signal, unless that will end a child of the caller. The broker sends
// such a one itself, and answers once the child has ended. Otherwise the SIGCHLD would often
// interrupt the caller's next call, and dash's `kill $a $b` would leave the second one running.
func (b *Broker) kill(c *seccompCall) error {
	pid, sig := c.intArg(0), unix.Signal(c.intArg(1))
	if pid == -1 {
		return unix.EPERM
	}
	ends := slices.Contains([]unix.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGKILL, unix.SIGTERM}, sig)
	if verdict := b.checkProcessOrGroup(pid); !ends || !b.holdsSignals || pid <= 0 || !errors.Is(verdict, errProceed) {
		return verdict
	}
	child, err := c.closeLater(unix.PidfdOpen(pid, 0))
	// A process that handles the signal might check its sender, so the kernel must send that one.
	if s := readThreadStatus(pid); err != nil || s.field("PPid") != fmt.Sprint(c.thread) || s.signals("SigBlk", "SigIgn", "SigCgt")&(1<<(sig-1)) != 0 {
		return errProceed
	}
	if err := unix.PidfdSendSignal(child, sig, nil, 0); err != nil {
		return err
	}
	ended := []unix.PollFd{{Fd: int32(child), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(ended, int(signalInterval.Milliseconds())); !errors.Is(err, unix.EINTR) {
			return nil
		}
	}
}

func (b *Broker) checkPriority(c *seccompCall, process int) error {
	switch who := c.intArg(1); {
	case who < 0:
		return unix.ESRCH
	case c.intArg(0) == process:
		return b.checkProcess(who)
	case c.intArg(0) == process+1:
		return b.checkProcessOrGroup(-who)
	}
	// That would be every process of the user.
	return unix.EPERM
}

// checkProcess takes a process's ID or a thread's. Zero is the caller.
func (b *Broker) checkProcess(pid int) error {
	if pid == 0 {
		return errProceed
	}
	if inPod, err := b.inPod(pid); err != nil {
		return unix.ESRCH
	} else if !inPod {
		return unix.EPERM
	}
	return errProceed
}

// checkProcessOrGroup takes a negative number for a group. Checking one member is enough: a group
// lies within a session, and no session extends beyond a pod.
func (b *Broker) checkProcessOrGroup(id int) error {
	if id >= 0 {
		return b.checkProcess(id)
	}
	if err := b.checkProcess(-id); !errors.Is(err, unix.ESRCH) {
		return err
	}
	// The group may have outlived its leader.
	all, err := procfs.AllProcs()
	if err != nil {
		return err
	}
	for _, p := range all {
		if group, err := unix.Getpgid(p.PID); err == nil && group == -id {
			if err := b.checkProcess(p.PID); !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
	}
	return unix.ESRCH
}

// inPod fails if there is no such process. Launchers adopt orphans, so each of a
// pod's processes descends from one.
func (b *Broker) inPod(pid int) (bool, error) {
	for at := pid; at > 0; {
		info, err := proc.Lookup(at)
		switch {
		case err != nil && at == pid:
			return false, err
		case errors.Is(err, unix.ESRCH):
			// An ancestor has just ended, and its child has another parent now.
			if first, _ := proc.Lookup(pid); unix.Kill(at, 0) == nil || first.Parent == at {
				return false, nil
			}
			at = pid
		case err != nil:
			return false, nil //nolint:nilerr // An ancestor that /proc hides is another user's.
		case b.isLauncher(info.Parent):
			return true, nil
		default:
			at = info.Parent
		}
	}
	return false, nil
}

func (b *Broker) signalByDescriptor(c *seccompCall) error {
	target, err := c.descriptor(c.intArg(0))
	if err != nil {
		return err
	}
	info, err := os.ReadFile(fmt.Sprintf("/proc/self/fdinfo/%d", target))
	if err != nil {
		return err
	}
	var pid int
	_, field, _ := strings.Cut(string(info), "\nPid:")
	if _, err := fmt.Sscan(field, &pid); err != nil || pid == 0 {
		return unix.EBADF
	} else if reaped := pid < 0; reaped {
		return unix.ESRCH
	}
	if err := b.checkProcess(pid); !errors.Is(err, errProceed) {
		return err
	}
	return unix.PidfdSendSignal(target, unix.Signal(c.intArg(1)), nil, c.intArg(3))
}

// threadStatus is the text of a thread's status file. It is empty if the thread has gone.
type threadStatus string

func readThreadStatus(thread int) threadStatus {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	return threadStatus(text)
}

func (s threadStatus) field(name string) string {
	_, rest, _ := strings.Cut(string(s), "\n"+name+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}

// signals joins the named sets. Signal 1 is the lowest bit.
func (s threadStatus) signals(names ...string) (all uint64) {
	for _, name := range names {
		set, _ := strconv.ParseUint(s.field(name), 16, 64)
		all |= set
	}
	return all
}

// System V objects outlast their processes, and nothing in them says which pod made them.
// So the broker makes them, and notes each for the agent to remove.

// getIPC serves a call that takes a key first, and its flags last.
func getIPC(kind string, flags int) callHandler {
	return func(b *Broker, c *seccompCall) error {
		args := [3]uintptr{uintptr(c.args[0]), uintptr(c.args[1]), uintptr(c.args[2])}
		asked := args[flags]
		if b.ipcNotes == "" || c.intArg(0) != unix.IPC_PRIVATE && asked&unix.IPC_CREAT == 0 {
			return errProceed
		}
		args[flags] |= unix.IPC_EXCL
		id, _, errno := unix.Syscall(uintptr(c.number), args[0], args[1], args[2])
		switch {
		case errors.Is(errno, unix.EEXIST) && asked&unix.IPC_EXCL == 0:
			return errProceed
		case errno != 0:
			return errno
		}
		c.result = int64(id)
		// Naming each note after the kernel's slot bounds the number of notes, however many objects come and go.
		const slots = 1 << 15
		_ = os.WriteFile(filepath.Join(b.ipcNotes, fmt.Sprint(kind, "-", id%slots)), fmt.Append(nil, id), 0o600)
		return nil
	}
}
