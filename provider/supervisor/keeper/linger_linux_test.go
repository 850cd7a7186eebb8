package keeper

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// oldKernelKeeper is foregroundKeeper where a pidfd tells no exit code, as before Linux 6.15.
func (n *node) oldKernelKeeper() (keeper *exec.Cmd) {
	const syscallNumber, secondArgument = 0, 24
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: syscallNumber},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_IOCTL, Jf: 3},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: secondArgument},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.PIDFD_GET_INFO, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOTTY)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	started := make(chan error)
	go func() {
		// The thread stays locked, so that its filter ends with this goroutine.
		runtime.LockOSThread()
		err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
		if _, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program))); errno != 0 {
			err = errno
		}
		keeper = n.foregroundKeeper("")
		started <- err
	}()
	check(n.t, <-started)
	n.external = true
	eventually(n.t, "the keeper", func() bool {
		info, _ := proc.Lookup(n.keeperPID())
		return info.Parent == keeper.Process.Pid
	})
	// An answer shows that it has adopted the tasks.
	wantError(n.t, n.Signal(n.t.Context(), "none", 0), "not found")
	return keeper
}

// stopService does what systemd does: it signals the process that it started, and waits for that.
func stopService(t *testing.T, keeper *exec.Cmd) {
	t.Helper()
	check(t, keeper.Process.Signal(syscall.SIGTERM))
	check(t, keeper.Wait())
}

func (n *node) lingerers() (found []proc.Identity) {
	for _, p := range must(proc.List()) {
		args, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.PID))
		if strings.HasSuffix(string(args), "linger\x00"+n.stateDir+"\x00") {
			found = append(found, p.Identity)
		}
	}
	return found
}

// restartsKeepExitCodes takes a function that makes a task of a script.
func (n *node) restartsKeepExitCodes(task func(id, script string) Spec) {
	t := n.t
	keeper := n.oldKernelKeeper()
	between, after, killed := task("between", awaitFile("between")+"echo unread; exit 3"), task("after", awaitFile("after")+"echo bye"), task("killed", awaitFile("never"))
	early := must(proc.Lookup(n.start(between).PID)).Identity
	n.start(after)
	n.start(killed)
	first := must(proc.Lookup(n.keeperPID())).Identity

	stopService(t, keeper)
	n.touch("between")
	eventually(t, "the end of the first task", early.Gone)
	for range 3 {
		stopService(t, n.oldKernelKeeper())
	}
	n.oldKernelKeeper()
	check(t, first.Signal(syscall.SIGTERM))
	if got := n.lingerers(); !slices.Equal(got, []proc.Identity{first}) {
		t.Errorf("%v linger, want only %v", got, first)
	}

	n.wantExit(between.ID, 3)
	wantText(t, n.output(between.ID, provider.Stdout), "unread\n")
	check(t, first.Signal(syscall.SIGSTOP))
	n.touch("after")
	n.wantExit(after.ID, 0)
	n.printed(after.ID, "bye")
	check(t, n.Signal(t.Context(), killed.ID, syscall.SIGKILL))
	n.wantExit(killed.ID, 137)
	eventually(t, "the first keeper's end", func() bool { return !first.Running() })
	if ended, later := n.exited(between.ID), n.exited(after.ID); !ended.FinishedAt.After(ended.StartedAt) || !ended.FinishedAt.Before(later.FinishedAt) {
		t.Errorf("the times of %+v and %+v", ended, later)
	}
}

func TestRestartKeepsExitCodes(t *testing.T) {
	n := newNode(t)
	n.restartsKeepExitCodes(n.shell)
}

func TestRestartKeepsContainersExitCodes(t *testing.T) {
	withEachRuntime(t, func(_ *testing.T, e *engine) {
		e.restartsKeepExitCodes(func(_, script string) Spec { return e.container(script) })
	})
}

// This also shows that oldKernelKeeper works.
func TestKilledServiceTakesItsKeeperAlong(t *testing.T) {
	n := newNode(t)
	service := n.oldKernelKeeper()
	n.start(n.shell("a", awaitFile("go")))
	keeper := must(proc.Lookup(n.keeperPID())).Identity
	check(t, keeper.Signal(syscall.SIGSTOP))
	check(t, service.Process.Kill())
	eventually(t, "the keeper's end", func() bool { return !keeper.Running() })

	service = n.oldKernelKeeper()
	n.touch("go")
	if state := n.exited("a"); !state.Lost {
		t.Errorf("got %+v, want a lost exit", state)
	}
	n.stopKeeper(syscall.SIGKILL)
	wantError(t, service.Wait(), "exit status 137")
}

func TestOnDemandKeeperNotesEndsAfterItsStop(t *testing.T) {
	n := newNode(t)
	spec := n.shell("a", awaitFile("go")+"printf unread >&2; exit 4")
	n.start(spec)
	keeper := must(proc.Lookup(n.keeperPID())).Identity
	n.stopKeeper(syscall.SIGTERM)
	n.touch("go")
	eventually(t, "the keeper's end", keeper.Gone)
	wantText(t, n.output("a", provider.Stderr), "unread")

	rebooted := nodeAt(t, n.stateDir)
	rebooted.reboot()
	rebooted.wantExit("a", 4)
	n.start(spec)
	n.wantExit("a", 4)
}

func TestEndsDuringRestartsAreKept(t *testing.T) {
	n := newNode(t)
	n.run()
	const tasks = 12
	for i := range tasks {
		n.start(n.shell(fmt.Sprint(i), fmt.Sprintf("trap 'exit %d' USR1; echo ready; sleep 1000 & wait", i)))
		n.printed(fmt.Sprint(i), "ready")
		main, keeper := must(n.State(fmt.Sprint(i))).PID, n.keeperPID()
		check(t, syscall.Kill(keeper, syscall.SIGTERM))
		check(t, syscall.Kill(main, syscall.SIGUSR1))
		eventually(t, "the next keeper", func() bool { return n.keeperPID() != keeper })
		n.wantExit(fmt.Sprint(i), i)
	}
}

// /proc gives the files of a process that is not dumpable to root.
func TestUnprivilegedKeeperIsNotDumpable(t *testing.T) {
	n := newNode(t)
	n.external = true
	keeper := exec.Command("/proc/self/exe", CommandName, OnDemandMode, n.stateDir)
	if os.Geteuid() == 0 {
		const user = 54329
		keeper.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: user}}
		check(t, exec.Command("chown", "-R", fmt.Sprint(user), n.work+"/..").Run())
	}
	keeper.ExtraFiles = []*os.File{must(os.Open(os.DevNull))}
	defer procio.Close(keeper.ExtraFiles...)
	check(t, keeper.Start())
	go func() { _ = keeper.Wait() }()
	n.start(n.shell("a", awaitFile("go")+"cat /proc/self/oom_score_adj"))
	if owner := must(os.Stat(fmt.Sprintf("/proc/%d/environ", n.keeperPID()))).Sys().(*syscall.Stat_t).Uid; owner != 0 {
		t.Errorf("user %d may dump the keeper", owner)
	}
	n.stopKeeper(syscall.SIGTERM)
	n.touch("go")
	eventually(t, "the noted end", func() bool { return n.store.Task("a").ReadExitDraft() != nil })
	n.external = false
	n.run()
	n.wantExit("a", 0)
}
