package keeper

import (
	"errors"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"
)

// Before Linux 6.15 only a parent learns how a process ended. So a keeper that
// stops lingers until the last task that it started has ended. It serves nobody,
// and notes each end in the draft of the task's exit record, which it keeps
// locked until then. The keeper that has adopted the task completes the record.

// lingerTimeout bounds the wait for a lingering keeper to note an end.
const lingerTimeout = 30 * time.Second

// beginLingering returns only if it cannot. Exec keeps the children, and drops
// the lock, the clients and the memory.
func beginLingering(stateDir string) error {
	self, err := executable()
	if err != nil {
		return err
	}
	return os.NewSyscallError("exec", syscall.Exec(self, []string{os.Args[0], commandName, lingerMode, stateDir}, nil))
}

// lingeringTask is a task whose main process is a child of this one.
type lingeringTask struct {
	dir   taskDir
	run   *runRecord
	draft *os.File
}

func linger(stateDir string) error {
	// This delays no shutdown of the host, which waits for the children anyway.
	signal.Ignore(syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	nameProcess()
	store, err := openStore(stateDir)
	if err != nil {
		return err
	}
	tasks, err := store.ownChildren()
	if err != nil {
		return err
	}
	trim()
	var logging sync.WaitGroup
	defer logging.Wait()
	var failures error
	for len(tasks) > 0 {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if err != nil && !errors.Is(err, syscall.EINTR) {
			return os.NewSyscallError("wait", err)
		}
		if t, ok := tasks[pid]; ok {
			delete(tasks, pid)
			exit := exitRecord{StartedAt: t.run.StartedAt, FinishedAt: time.Now(), ExitCode: ExitCode(status)}
			failures = errors.Join(failures, writeDraft(t.draft, exit.stamped()), t.draft.Close())
			logging.Go(func() { store.awaitLoggedOutput(t.dir, t.run) })
		}
	}
	return failures
}

// ownChildren returns, by PID and with their drafts locked, the tasks that this process can wait for.
func (s store) ownChildren() (map[int]lingeringTask, error) {
	ids, err := s.list()
	tasks := map[int]lingeringTask{}
	for _, id := range ids {
		run, _, _ := s.readRun(id)
		if run == nil || run.BootID != s.bootID {
			continue
		}
		if info, err := lookUpProcess(run.Process.PID); err != nil || info.identity != run.Process || info.parent != os.Getpid() {
			continue
		}
		if draft, err := s.task(id).openDraft(exitFile); err == nil && flockWithin(draft, killTimeout) == nil {
			tasks[run.Process.PID] = lingeringTask{dir: s.task(id), run: run, draft: draft}
		}
	}
	return tasks, err
}

// awaitNotedEnd returns what an earlier keeper saw of a process that has ended, or nil.
func (d taskDir) awaitNotedEnd(process identity) *exitRecord {
	poll(lingerTimeout, func() bool {
		info, err := lookUpProcess(process.PID)
		unreaped := err == nil && info.identity == process && info.parent != 1
		locked, _ := isLocked(d.path(exitFile + draftSuffix))
		if unreaped && locked && info.parent > 0 {
			// Its parent lingers, and may have been stopped.
			_ = syscall.Kill(info.parent, syscall.SIGCONT)
		}
		return !unreaped && !locked
	})
	return d.notedEnd()
}
