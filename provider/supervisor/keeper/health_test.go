package keeper

import (
	"errors"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
)

func TestHungKeeperIsReported(t *testing.T) {
	for name, cure := range map[string]syscall.Signal{"resumed": syscall.SIGCONT, "killed": syscall.SIGKILL} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.checkPeriod, n.checkTick = 50*time.Millisecond, 300*time.Millisecond
			n.run()
			n.start(n.spec("a", "sleep", "1000"))
			check(t, n.Unreachable())
			keeper := must(lookUpProcess(n.keeperPID())).identity
			check(t, keeper.signal(syscall.SIGSTOP))

			const reason = "the keeper does not answer; kill the process whose PID is in"
			wantError(t, n.Start(t.Context(), n.spec("b", "true")), reason)
			n.changedAtLeast("", 2)
			_, err := n.Settle(t.Context(), "b")
			for _, err := range []error{
				err, n.Unreachable(), n.Signal(t.Context(), "a", 0), n.Remove(t.Context(), "a"), n.Attach(t.Context(), "a", provider.Streams{}),
			} {
				wantError(t, err, reason)
			}

			check(t, keeper.signal(cure))
			n.changedAtLeast("", 3)
			eventually(t, "a keeper that answers", func() bool { return n.Unreachable() == nil })
			n.start(n.spec("b", "true"))
			n.wantExit("b", 0)
		})
	}
}

func TestHungTrampolineIsBounded(t *testing.T) {
	t.Parallel()
	stuck := bystander(t)
	gateIn, gate, err := os.Pipe()
	check(t, err)
	failure, failureOut, err := os.Pipe()
	check(t, err)
	defer closeFiles(gateIn, failureOut)
	endings := make(chan ending, 1)
	h := &host{reaper: &reaper{children: map[int]chan<- ending{stuck.PID: endings}}, killer: new(killer)}
	main := &child{host: h, id: stuck, endings: endings, command: &command{}, gate: gate, failure: failure}
	wantText(t, releaseWithin(main, time.Millisecond), "the command did not start in 1ms")
	eventually(t, "the trampoline's end", func() bool { return !stuck.running() })
}

func TestHungTasksKeepNoOtherFromTheDisk(t *testing.T) {
	t.Parallel()
	s := &server{disk: make(chan struct{}, diskWorkers)}
	served := make(chan struct{})
	go func() {
		defer close(served)
		for range diskWorkers + 1 {
			s.useDisk()
		}
	}()
	eventually(t, "a turn at the disk", func() bool { return isClosed(served) })
}

func TestLaunchOfAnEarlierKeeperIsBounded(t *testing.T) {
	t.Parallel()
	dir := taskDir(t.TempDir())
	defer closeFiles(must(dir.lock(0)))
	if _, err := dir.lock(time.Millisecond); !errors.Is(err, unix.EWOULDBLOCK) {
		t.Errorf("a second lock gives %v", err)
	}
	killed := false
	check(t, dir.awaitLaunch(time.Millisecond, func() { killed = true }))
	if !killed {
		t.Error("the launch was left to hang")
	}
}
