package daemon

import (
	"context"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

func TestTerminalOutputIsCompleteAtExit(t *testing.T) {
	t.Parallel()
	c := &taskIO{dir: keeper.TaskDir(t.TempDir()), buffers: new(procio.BufferPool), throttle: make(chan struct{}, 1)}
	stdio := must(c.createTerminal(&keeper.TaskRequest{TTY: true, Stdin: true}))
	defer procio.Close(stdio[:]...)
	w := c.clients.Attach()
	must(stdio[1].WriteString("last words"))
	c.endInput()
	c.startPumps()
	c.flush()
	w.End(nil)
	var out []byte
	check(t, w.Copy(func(_ provider.LogStream, data []byte) error {
		out = append(out, data...)
		return nil
	}))
	wantText(t, string(out), "last words")
}

func TestHungTrampolineIsBounded(t *testing.T) {
	t.Parallel()
	process := exec.CommandContext(t.Context(), "sleep", "1000")
	check(t, process.Start())
	t.Cleanup(func() { _ = process.Wait() })
	stuck := must(proc.Lookup(process.Process.Pid)).Identity
	gateIn, gate, err := os.Pipe()
	check(t, err)
	failure, failureOut, err := os.Pipe()
	check(t, err)
	defer procio.Close(gateIn, failureOut)
	exits := make(chan proc.Exit, 1)
	h := &processManager{reaper: &reaper{children: map[int]chan<- proc.Exit{stuck.PID: exits}}, killer: new(proc.Killer)}
	child := &trampoline{main: &mainProcess{processes: h, id: stuck, exits: exits}, gate: gate, failure: failure}
	wantText(t, child.startWithin(&proc.Command{}, time.Millisecond), "the command did not start in 1ms")
	eventually(t, "the trampoline's end", func() bool { return !stuck.Running() })
}

func TestHungTasksKeepNoOtherFromTheDisk(t *testing.T) {
	t.Parallel()
	s := &server{diskLimiter: make(chan struct{}, diskWorkers)}
	served := make(chan struct{})
	go func() {
		defer close(served)
		for range diskWorkers + 1 {
			s.acquireDisk()
		}
	}()
	eventually(t, "a turn at the disk", func() bool { return isClosed(served) })
}

// The clock here is synctest's, so the shares are exact.
func TestFloodsShareAThirdOfACoreAndOthersNeverWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const work, span = time.Millisecond, 3 * time.Second
		rests, end := make(chan struct{}, 1), time.Now().Add(span)
		var chunks [4]atomic.Int64
		var group sync.WaitGroup
		for i := range chunks {
			group.Go(func() {
				for flood := throttled(rests, func([]byte) { time.Sleep(work) }); time.Now().Before(end); chunks[i].Add(1) {
					flood(nil)
				}
			})
		}
		for modest := throttled(rests, func([]byte) { time.Sleep(work) }); time.Now().Before(end); time.Sleep(25 * work) {
			began := time.Now()
			if modest(nil); time.Since(began) != work {
				t.Errorf("a modest stream took %s", time.Since(began))
			}
		}
		group.Wait()
		fair := int64(span/work) / pauseFactor / int64(len(chunks))
		for i := range chunks {
			if got := chunks[i].Load(); got < fair-5 || got > fair+5 {
				t.Errorf("flood %d passed %d chunks, want about %d", i, got, fair)
			}
		}
	})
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

func wantText(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got %.300q (%d bytes), want %.300q (%d bytes)", got, len(got), want, len(want))
	}
}
