package keeper

import (
	"context"
	"os"
	"syscall"
	"testing"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

func TestShutdown(t *testing.T) {
	n := newNode(t)
	check(t, n.Shutdown(t.Context()))
	if n.keeperPID() != 0 {
		t.Error("Shutdown started a keeper")
	}
	n.foregroundKeeper("")
	eventually(t, "the keeper", func() bool { return n.keeperPID() != 0 })
	keeper := must(proc.Lookup(n.keeperPID())).Identity
	n.start(n.spec("a", "sleep", "1000"))
	wantError(t, n.Shutdown(t.Context()), "task a is running")

	check(t, n.Signal(t.Context(), "a", syscall.SIGKILL))
	n.wantExit("a", 137)
	check(t, n.Shutdown(t.Context()))
	wantEnded(t, keeper)
	check(t, n.Shutdown(t.Context()))
	if n.keeperRuns() {
		t.Error("a keeper runs")
	}
}

func TestCancelledSpawnLeavesNoKeeperHalfStarted(t *testing.T) {
	n := newNode(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, n.spawn(ctx), "canceled")
	for _, name := range []string{LockFile, LogFile, "crash.log", SocketFile} {
		if _, err := os.Stat(n.store.Path(name)); err != nil {
			t.Error(err)
		}
	}
}
