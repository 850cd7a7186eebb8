package keeper

import (
	"errors"
	"syscall"
)

// recoverTasks adopts the tasks that an earlier keeper left. None waits for another.
func (s *server) recoverTasks() error {
	ids, err := s.store.list()
	if err != nil {
		return err
	}
	for _, id := range ids {
		state, err := s.store.state(id)
		if err != nil {
			s.log.Error("Leaving a task alone", "task", id, "err", err)
			continue
		} else if state.Phase == Exited {
			continue
		}
		t, _, err := s.claim(id)
		if err != nil {
			return err
		}
		go func() {
			if err := s.recoverTask(t, state.Phase); err != nil {
				t.log.Error("Leaving a task alone", "err", err)
				s.release(t)
			}
		}()
	}
	return nil
}

func (s *server) recoverTask(t *task, phase Phase) error {
	if phase != Running {
		if err := s.settle(t); err != nil {
			return err
		}
	}
	run, confirmed, err := s.store.readRun(t.id)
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

// settle waits until a launch that lost its keeper has either run the command or withdrawn its intent.
func (s *server) settle(t *task) error {
	record, err := readRecord[runtimeRecord](t.dir, runtimeFile)
	if record != nil {
		return (&ociRuntime{runtimeRecord: *record, host: s.host, task: t}).settle(s.store)
	}
	kill := func() {
		if run, _, _ := s.store.readRun(t.id); run != nil {
			_ = run.Process.signal(syscall.SIGKILL)
		}
	}
	if errors.Is(err, errDamaged) {
		// Only the runtime could tell whether the container has been started, or start it.
		t.dir.setAside(runtimeFile)
		defer kill()
	}
	return t.dir.awaitLaunch(runtimeTimeout, kill)
}

func (s *server) adopt(t *task, run *runRecord, confirmed bool) {
	t.log.Info("Adopting a task", "pid", run.Process.PID)
	s.store.markProcess(t.id, run.Process)
	t.run, t.adopted, t.foundGone = *run, true, run.Process.gone()
	t.main = s.host.adopt(run)
	var err error
	// A salvaged record names no log. The output must still be read, or the task would block.
	if run.LogPath != "" {
		err = t.console.openLog(run)
	}
	if !run.TTY {
		err = errors.Join(err, t.console.connect())
	}
	if err != nil {
		t.log.Error("Could not take over a task's output", "err", err)
	}
	t.console.begin()
	if confirmed {
		s.supervise(t)
	} else {
		_ = s.confirm(t)
	}
}
