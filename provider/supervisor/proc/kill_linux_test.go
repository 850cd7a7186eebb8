package proc

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

func TestKillUser(t *testing.T) {
	wantError(t, KillUser(0), "refusing")
	wantError(t, KillUser(uint32(os.Getuid())), "refusing")
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	uid := uint32(2_000_000_000 + os.Getpid())
	for _, p := range must(List()) {
		if owner, _ := realUID(p.PID); owner == uid {
			t.Skipf("user %d is in use", uid)
		}
	}
	victim, other := sleeper(t, &syscall.Credential{Uid: uid, Gid: uid}), sleeper(t, nil)
	check(t, KillUser(uid))
	if victim.Running() {
		t.Error("the user's process still runs")
	}
	if !other.Running() {
		t.Error("another user's process was killed")
	}
}

func TestProcessForkedDuringAScanIsKilled(t *testing.T) {
	t.Parallel()
	child := exec.CommandContext(t.Context(), "sleep", "1000")
	check(t, new(Killer).KillAll(func(table *Table) []Info {
		if child.Process == nil {
			check(t, child.Start())
		}
		return table.Subtrees(func(p Info) bool { return p.PID == child.Process.Pid }, nil)
	}))
	if info := must(Lookup(child.Process.Pid)); !info.Zombie {
		t.Fatal("the child still runs")
	}
	wantError(t, child.Wait(), "killed")
}

func TestScanSinceAMarkSkipsOlderProcesses(t *testing.T) {
	t.Parallel()
	// A scan falls back to all processes when the PIDs go round.
	eventually(t, "a scan of the new processes alone", func() bool {
		mark, child := MarkForks(), exec.Command("true")
		check(t, child.Start())
		table := must(scan(mark))
		check(t, child.Wait())
		if _, found := table.ByPID[child.Process.Pid]; !found {
			t.Fatal("the scan missed a new process")
		}
		_, older := table.ByPID[os.Getpid()]
		return !older
	})
}

// sleeper starts a process that ends with the test.
func sleeper(t *testing.T, user *syscall.Credential) Identity {
	process := exec.CommandContext(t.Context(), "sleep", "1000")
	process.SysProcAttr = &syscall.SysProcAttr{Credential: user}
	check(t, process.Start())
	t.Cleanup(func() { _ = process.Wait() })
	return must(Lookup(process.Process.Pid)).Identity
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if !procio.Poll(ctx, 10*time.Millisecond, holds) {
		t.Fatalf("gave up waiting for %s", what)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}
