package confine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// ioprioWhoProcess is to ioprio_set what PRIO_PROCESS is to setpriority. The next value means a group.
const ioprioWhoProcess = 1

// callsOnAProcess take its ID, or a thread's, as their first argument.
func callsOnAProcess() []int {
	return []int{
		unix.SYS_TKILL, unix.SYS_TGKILL, unix.SYS_RT_SIGQUEUEINFO, unix.SYS_RT_TGSIGQUEUEINFO, unix.SYS_PRLIMIT64,
		unix.SYS_SCHED_SETAFFINITY, unix.SYS_SCHED_SETATTR, unix.SYS_SCHED_SETPARAM, unix.SYS_SCHED_SETSCHEDULER,
	}
}

// processHandlers keep signals, limits and priorities among the pod's own processes.
func processHandlers() map[int]handler {
	all := map[int]handler{
		unix.SYS_KILL:              (*Broker).kill,
		unix.SYS_PIDFD_SEND_SIGNAL: (*Broker).signalByDescriptor,
		unix.SYS_SETPRIORITY:       func(b *Broker, c *call) error { return b.checkPriority(c, unix.PRIO_PROCESS) },
		unix.SYS_IOPRIO_SET:        func(b *Broker, c *call) error { return b.checkPriority(c, ioprioWhoProcess) },
	}
	for _, number := range callsOnAProcess() {
		all[number] = func(b *Broker, c *call) error { return b.checkProcess(c.intArg(0)) }
	}
	for _, number := range fcntlCalls() {
		all[number] = func(b *Broker, c *call) error { return b.checkProcessOrGroup(c.intArg(2)) }
	}
	return all
}

// kill lets the kernel send a signal, unless that will end a child of the caller. The broker sends
// such a one itself, and answers once the child has ended. Otherwise the SIGCHLD would often
// interrupt the caller's next call, and dash's `kill $a $b` would leave the second one running.
func (b *Broker) kill(c *call) error {
	pid, sig := c.intArg(0), unix.Signal(c.intArg(1))
	if pid == -1 {
		return unix.EPERM
	}
	ends := slices.Contains([]unix.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGKILL, unix.SIGTERM}, sig)
	if verdict := b.checkProcessOrGroup(pid); !ends || !b.holdsSignals || pid <= 0 || !errors.Is(verdict, errProceed) {
		return verdict
	}
	child, err := c.keep(unix.PidfdOpen(pid, 0))
	// A process that takes the signal might look at who sent it.
	if s := statusOf(pid); err != nil || s.field("PPid") != fmt.Sprint(c.thread) || s.signals("SigBlk", "SigIgn", "SigCgt")&(1<<(sig-1)) != 0 {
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

func (b *Broker) checkPriority(c *call, process int) error {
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

// checkProcessOrGroup takes a negative number for a group. One member speaks for all:
// a group lies within a session, and no session reaches out of a pod.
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
		parent, err := parentOf(at)
		switch {
		case err != nil && at == pid:
			return false, err
		case errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH):
			// An ancestor has just ended, and its child has another parent now.
			if first, _ := parentOf(pid); unix.Kill(at, 0) == nil || first == at {
				return false, nil
			}
			at = pid
		case err != nil:
			return false, nil //nolint:nilerr // An ancestor that /proc hides is another user's.
		case b.isLauncher(parent):
			return true, nil
		default:
			at = parent
		}
	}
	return false, nil
}

func parentOf(pid int) (int, error) {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return 0, err
	}
	stat, err := p.Stat()
	return stat.PPID, err
}

func (b *Broker) signalByDescriptor(c *call) error {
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
