package daemon

import (
	"errors"
	"syscall"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// recoverTasks adopts the tasks that an earlier keeper left. None waits for another.
func (s *server) recoverTasks() error {
	ids, err := s.store.List()
	if err != nil {
		return err
	}
	for _, id := range ids {
		state, err := s.store.State(id)
		if err != nil {
			s.log.Error("leaving a task alone", "task", id, "error", err)
			continue
		} else if state.Phase == keeper.Exited {
			continue
		}
		t, _, err := s.claim(id)
		if err != nil {
			return err
		}
		go func() {
			if err := s.recoverTask(t, state.Phase); err != nil {
				t.log.Error("leaving a task alone", "error", err)
				s.release(t)
			}
		}()
	}
	return nil
}

func (s *server) recoverTask(t *task, phase keeper.Phase) error {
	if phase != keeper.Running {
		if err := s.resolveLaunch(t); err != nil {
			return err
		}
	}
	run, confirmed, err := s.store.ReadRun(t.id)
	switch {
	case err != nil:
		return err
	case run == nil:
		s.release(t)
	default:
		s.adopt(t, run, confirmed)
	}
	return nil
}

// resolveLaunch waits until a launch whose keeper died has either run the command or deleted its intent.
func (s *server) resolveLaunch(t *task) error {
	record, err := keeper.ReadRecord[keeper.RuntimeRecord](t.dir, keeper.RuntimeFile)
	if record != nil {
		return (&runtimeClient{config: *record, processes: s.processes, task: t}).resolveLaunch(s.store)
	}
	kill := func() {
		if run, _, _ := s.store.ReadRun(t.id); run != nil {
			_ = run.Process.Signal(syscall.SIGKILL)
		}
	}
	if errors.Is(err, keeper.ErrDamaged) {
		// Only the runtime could tell whether the container has been started, or start it.
		t.dir.SetAside(keeper.RuntimeFile)
		defer kill()
	}
	return t.dir.AwaitLaunch(keeper.RuntimeTimeout, kill)
}

func (s *server) adopt(t *task, run *keeper.RunRecord, confirmed bool) {
	t.log.Info("adopting a task", "pid", run.Process.PID)
	s.store.MarkProcess(t.id, run.Process)
	t.run = *run
	t.main = s.processes.adopt(run)
	var err error
	// A salvaged record names no log. The output must still be read, or the task would block.
	if run.LogPath != "" {
		err = t.io.openLog(run)
	}
	if !run.TTY {
		err = errors.Join(err, t.io.connect())
	}
	if err != nil {
		t.log.Error("could not take over a task's output", "error", err)
	}
	t.io.startPumps()
	if confirmed {
		s.supervise(t)
	} else {
		_ = s.confirm(t)
	}
}

// resolveLaunch handles a container's launch whose keeper died. Afterwards the container has either
// been started, or is gone together with its records.
func (r *runtimeClient) resolveLaunch(store keeper.TaskStore) error {
	t := r.task
	// A `start` that is still at work holds the lock.
	if err := t.dir.AwaitLaunch(r.config.Timeout, r.killCalls); err != nil {
		return err
	}
	if run, _, err := store.ReadRun(t.id); err != nil {
		return err
	} else if run != nil && t.dir.Has(keeper.InitFile) {
		if started, err := r.mayHaveStarted(run.Process); started || err != nil {
			return err
		}
	}
	t.log.Info("deleting a container that was never started")
	r.discard()
	return t.dir.Remove()
}

func (r *runtimeClient) mayHaveStarted(process proc.Identity) (bool, error) {
	if !process.AwaitsExec() {
		return true, nil
	}
	status, err := r.status()
	if err != nil && process.AwaitsExec() {
		r.task.log.Warn("ending a container that may never start", "error", err)
		return true, process.Signal(syscall.SIGKILL)
	}
	return status != "created", nil
}

// discard deletes a container that was never started, however far its creation got.
func (r *runtimeClient) discard() {
	r.killCalls()
	if err := r.run(runtimeCall{args: []string{"delete", "--force", r.task.id}}); err != nil {
		r.task.log.Warn("could not delete a container", "error", err)
	}
}
