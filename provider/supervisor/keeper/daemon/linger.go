package daemon

import (
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// Before Linux 6.15 only a parent learns how a process ended. So a keeper that
// stops lingers until the last task that it started has ended. It takes no requests,
// and writes each exit to the draft of the task's exit record, which it keeps
// locked until then. The keeper that has adopted the task completes the record.

// lingerTimeout bounds the wait for a lingering keeper to write an exit.
const lingerTimeout = 30 * time.Second

// beginLingering returns only if it cannot. Exec keeps the children, and drops
// the lock, the clients and the memory.
func beginLingering(stateDir string) error {
	self, err := proc.Executable()
	if err != nil {
		return err
	}
	return os.NewSyscallError("exec", syscall.Exec(self, []string{os.Args[0], keeper.CommandName, lingerMode, stateDir}, nil))
}

// lingeringTask is a task whose main process is a child of this one.
type lingeringTask struct {
	dir   keeper.TaskDir
	run   *keeper.RunRecord
	draft *os.File
}

func linger(stateDir string) error {
	// Ignoring these does not delay the host's shutdown, which waits for the children anyway.
	signal.Ignore(syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	proc.SetName()
	store, err := keeper.OpenTaskStore(stateDir)
	if err != nil {
		return err
	}
	tasks, err := ownChildren(store)
	if err != nil {
		return err
	}
	trimMemory()
	var logging sync.WaitGroup
	defer logging.Wait()
	var failures error
	for len(tasks) > 0 {
		pid, status, err := proc.Wait(-1, 0)
		if err != nil {
			return err
		}
		if t, ok := tasks[pid]; ok {
			delete(tasks, pid)
			exit := keeper.ExitRecord{StartedAt: t.run.StartedAt, FinishedAt: time.Now(), ExitCode: proc.ExitCode(status)}
			failures = errors.Join(failures, keeper.WriteDraft(t.draft, exit), t.draft.Close())
			logging.Go(func() { awaitLoggedOutput(store, t.dir, t.run) })
		}
	}
	return failures
}

// ownChildren returns, by PID and with their drafts locked, the tasks that this process can wait for.
func ownChildren(store keeper.TaskStore) (map[int]lingeringTask, error) {
	ids, err := store.List()
	tasks := map[int]lingeringTask{}
	for _, id := range ids {
		run, _, _ := store.ReadRun(id)
		if run == nil || run.BootID != store.BootID {
			continue
		}
		if info, err := proc.Lookup(run.Process.PID); err != nil || info.Identity != run.Process || info.Parent != os.Getpid() {
			continue
		}
		if draft, err := store.Task(id).OpenDraft(keeper.ExitFile); err == nil && procio.FlockWithin(draft, proc.KillTimeout) == nil {
			tasks[run.Process.PID] = lingeringTask{dir: store.Task(id), run: run, draft: draft}
		}
	}
	return tasks, err
}

// awaitExitDraft returns what an earlier keeper saw of a process that has ended, or nil.
func awaitExitDraft(dir keeper.TaskDir, process proc.Identity) *keeper.ExitRecord {
	procio.PollFor(lingerTimeout, func() bool {
		info, err := proc.Lookup(process.PID)
		unreaped := err == nil && info.Identity == process && info.Parent != 1
		locked, _ := procio.IsLocked(dir.Path(keeper.ExitFile + keeper.DraftSuffix))
		if unreaped && locked && info.Parent > 0 {
			// Its parent is a lingering keeper, which SIGSTOP may have paused.
			_ = syscall.Kill(info.Parent, syscall.SIGCONT)
		}
		return !unreaped && !locked
	})
	return dir.ReadExitDraft()
}

// A FIFO loses what it holds when nobody has it open. So a keeper that lingers keeps
// its tasks' FIFOs open, and logs the last output of one that ends while no keeper serves.

// heldOutput holds descriptors of a task's FIFOs, which are never read or closed.
type heldOutput []int

func holdOutput(dir keeper.TaskDir) (held heldOutput) {
	for _, name := range []string{keeper.StdoutFile, keeper.StderrFile} {
		if fd, err := unix.Open(dir.Path(name), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			held = append(held, fd)
		}
	}
	return held
}

// keepAcrossExec clears close-on-exec, which is safe only in a process that will not fork again.
func (h heldOutput) keepAcrossExec() {
	for _, fd := range h {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFD, 0)
	}
}

// awaitLoggedOutput returns once the keeper that serves, or else the caller, has
// logged the last output of a task that has ended.
func awaitLoggedOutput(store keeper.TaskStore, dir keeper.TaskDir, run *keeper.RunRecord) {
	procio.PollFor(lingerTimeout, func() bool {
		if dir.Has(keeper.ExitFile) || !dir.Has(keeper.StdoutFile) {
			return true
		}
		lock, err := os.Open(store.Path(keeper.LockFile))
		if err != nil {
			return true
		}
		defer procio.Close(lock)
		if procio.Flock(lock, unix.LOCK_EX|unix.LOCK_NB) != nil {
			return false
		}
		logUnreadOutput(dir, run)
		return true
	})
}

// logUnreadOutput copies what is left in a task's FIFOs to its log. The caller must hold the store's
// lock, because a log may have only one writer.
func logUnreadOutput(dir keeper.TaskDir, run *keeper.RunRecord) {
	c := &taskIO{dir: dir, buffers: new(procio.BufferPool), throttle: make(chan struct{}, 1), log: slog.Default()}
	if run.LogPath != "" && c.connect() == nil && c.openLog(run) == nil {
		c.startPumps()
	}
	c.flush()
}
