package keeper

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// daemon is shell that leaves an orphan with neither the task's session nor its environment.
func daemon(pidFile string) string {
	return "(env -i setsid sh -c 'echo $$ >" + pidFile + "; exec sleep 1000' &); "
}

func TestWholeTreeEndsWithTask(t *testing.T) {
	n := newNode(t)
	spec := n.shell("a", "sleep 1000 & echo $! >child; "+daemon("daemon")+awaitFile("go"))
	main := n.start(spec).PID
	n.start(n.shell("b", daemon("other")+"exec sleep 1000"))
	fromExec := spec
	fromExec.Args = []string{"sh", "-c", "sleep 1000 >/dev/null 2>&1 & echo $! >exec"}
	check(t, runExec(t.Context(), fromExec, provider.Streams{}))
	tree, other := []proc.Identity{n.process("child"), n.process("daemon"), n.process("exec")}, n.process("other")

	members := must(proc.TreePIDs([]proc.Tree{{PID: main, Marker: spec.Marker}, {}}))
	for _, pid := range []int{main, tree[0].PID, tree[1].PID, tree[2].PID} {
		if !slices.Contains(members[0], pid) || slices.Contains(members[0], other.PID) || len(members[1]) > 0 {
			t.Errorf("members %v must hold %d and not %d", members, pid, other.PID)
		}
	}

	n.touch("go")
	n.wantExit("a", 0)
	wantEnded(t, tree...)
	if !other.Running() {
		t.Error("another task's daemon was killed")
	}
	check(t, n.Signal(t.Context(), "b", syscall.SIGKILL))
	n.wantExit("b", 137)
	wantEnded(t, other)
}

func TestKillEndsAdoptedTree(t *testing.T) {
	n := newNode(t)
	n.start(n.shell("a", daemon("daemon")+"exec sleep 1000"))
	orphan := n.process("daemon")
	n.stopKeeper(syscall.SIGKILL)
	check(t, n.Signal(t.Context(), "a", syscall.SIGKILL))
	n.exited("a")
	wantEnded(t, orphan)
}

func TestEscapedWriterDoesNotHoldUpExit(t *testing.T) {
	n := newNode(t)
	n.start(n.shell("a", awaitFile("go")))
	fifo := must(procio.OpenFIFO(n.store.Task("a").Path(StdoutFile), unix.O_RDWR, true))
	defer procio.Close(fifo)
	flood := exec.CommandContext(t.Context(), "yes", strings.Repeat("y", 200))
	flood.Stdout = fifo
	check(t, flood.Start())
	t.Cleanup(func() { _ = flood.Wait() })
	n.touch("go")
	n.wantExit("a", 0)
}

func TestTaskInheritsNothing(t *testing.T) {
	n := newNode(t)
	n.foregroundKeeper("trap '' HUP INT TTOU PIPE; umask 077; echo 500 >/proc/self/oom_score_adj; exec 7</dev/null; ")
	eventually(t, "the keeper", func() bool { return n.keeperPID() != 0 })
	spec := n.spec("a", "sleep", "1000")
	spec.NoNewPrivileges = true
	pid := n.start(spec).PID

	status := string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))))
	for _, line := range []string{"Umask:\t0022", "SigBlk:\t0000000000000000", "NoNewPrivs:\t1"} {
		if !strings.Contains(status, line) {
			t.Errorf("no %q in\n%s", line, status)
		}
	}
	// Signals 32 and 33 are the C library's own, and its posix_spawn leaves them ignored.
	_, rest, _ := strings.Cut(status, "SigIgn:\t")
	if ignored := must(strconv.ParseUint(rest[:16], 16, 64)) &^ (0b11 << 31); ignored != 0 {
		t.Errorf("the mask of ignored signals is %#x", ignored)
	}
	if score := string(must(os.ReadFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid)))); score != "0\n" {
		t.Errorf("its OOM score is adjusted by %s", score)
	}
	if session := must(unix.Getsid(pid)); session != pid {
		t.Errorf("process %d is in session %d", pid, session)
	}
	// The loader has files of its own open for a moment.
	eventually(t, "only stdio to be open", func() bool { return len(must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)))) == 3 })
	if diff := cmp.Diff(strings.Join(spec.Env, "\x00")+"\x00", string(must(os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))))); diff != "" {
		t.Error(diff)
	}
}

func TestExecConfinesOnlyItsCommand(t *testing.T) {
	t.Parallel()
	own, err := unix.PrctlRetInt(unix.PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0)
	check(t, err)
	for _, confined := range []bool{true, false, true, false} {
		var out screen
		spec := Spec{Args: []string{"grep", "NoNewPrivs", "/proc/self/status"}, NoNewPrivileges: confined}
		check(t, runExec(t.Context(), spec, provider.Streams{Stdout: &out}))
		if got := strings.HasSuffix(out.String(), "1\n"); got != (confined || own == 1) {
			t.Errorf("NoNewPrivileges %t gave %q", confined, out.String())
		}
	}
}

func TestProcessInExecveStaysAMember(t *testing.T) {
	n := newNode(t)
	spec := n.spec("a", "sleep", "1000")
	// The marker comes after more than one small read would take.
	spec.Env = slices.Insert(spec.Env, 0, "PADDING="+strings.Repeat("x", 8000), `AGAIN=exec sh -c "$AGAIN"`)
	main := n.start(spec).PID
	spec.Args = []string{"sh", "-c", `sh -c "$AGAIN" & echo $! >restless`}
	check(t, runExec(t.Context(), spec, provider.Streams{}))
	restless := n.process("restless")

	for i := range 2000 {
		if !must(proc.Lookup(restless.PID)).HasEnv(spec.Marker) {
			t.Fatalf("look %d missed the marker", i)
		}
	}
	if members := must(proc.TreePIDs([]proc.Tree{{PID: main, Marker: spec.Marker}})); !slices.Contains(members[0], restless.PID) {
		t.Errorf("members %v lack %d", members, restless.PID)
	}
	check(t, n.Signal(t.Context(), "a", syscall.SIGKILL))
	n.exited("a")
	wantEnded(t, restless)
}
