package keeper

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

func TestHungKeeperIsReported(t *testing.T) {
	for name, cure := range map[string]syscall.Signal{"resumed": syscall.SIGCONT, "killed": syscall.SIGKILL} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.checkPeriod, n.checkTick = 50*time.Millisecond, 300*time.Millisecond
			n.run()
			n.start(n.spec("a", "sleep", "1000"))
			check(t, n.Unreachable())
			keeper := must(proc.Lookup(n.keeperPID())).Identity
			check(t, keeper.Signal(syscall.SIGSTOP))

			const reason = "the keeper does not answer; kill the process whose PID is in"
			wantError(t, n.Start(t.Context(), n.spec("b", "true")), reason)
			n.changedAtLeast("", 2)
			_, err := n.Settle(t.Context(), "b")
			for _, err := range []error{
				err, n.Unreachable(), n.Signal(t.Context(), "a", 0), n.Remove(t.Context(), "a"), n.Attach(t.Context(), "a", provider.Streams{}),
			} {
				wantError(t, err, reason)
			}

			check(t, keeper.Signal(cure))
			n.changedAtLeast("", 3)
			eventually(t, "a keeper that answers", func() bool { return n.Unreachable() == nil })
			n.start(n.spec("b", "true"))
			n.wantExit("b", 0)
		})
	}
}

func TestLaunchOfAnEarlierKeeperIsBounded(t *testing.T) {
	t.Parallel()
	dir := TaskDir(t.TempDir())
	defer procio.Close(must(dir.Lock(0)))
	if _, err := dir.Lock(time.Millisecond); !errors.Is(err, unix.EWOULDBLOCK) {
		t.Errorf("a second lock gives %v", err)
	}
	killed := false
	check(t, dir.AwaitLaunch(time.Millisecond, func() { killed = true }))
	if !killed {
		t.Error("the launch was left to hang")
	}
}
