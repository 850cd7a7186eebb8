package keeper

import "errors"

// recoverTasks adopts the tasks that an earlier keeper left.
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
		if state.Phase == Running {
			s.adopt(t)
			continue
		}
		go func() {
			if err := s.settle(t); err != nil {
				t.log.Error("Leaving a task alone", "err", err)
				s.release(t)
				return
			}
			s.adopt(t)
		}()
	}
	return nil
}

// settle waits until a launch that lost its keeper has either run the command or withdrawn its intent.
func (s *server) settle(t *task) error {
	// Only a power cut damages this record, and that leaves no container either.
	if record, _ := readRecord[runtimeRecord](t.dir, runtimeFile); record != nil {
		return (&ociRuntime{runtimeRecord: *record, host: s.host, task: t}).settle()
	}
	dirLock, err := t.dir.lock()
	closeFiles(dirLock)
	return err
}

func (s *server) adopt(t *task) {
	run, confirmed, err := t.dir.readRun()
	if run != nil {
		err = t.dir.readInit(run)
	}
	if run == nil || err != nil {
		if err != nil {
			t.log.Error("Leaving a task alone", "err", err)
		}
		s.release(t)
		return
	}
	t.log.Info("Adopting a task", "pid", run.Process.PID)
	t.main = s.host.adopt(run)
	err = t.console.openLog(run)
	if !run.TTY {
		err = errors.Join(err, t.console.connect())
	}
	if err != nil {
		t.log.Error("Could not take over a task's output", "err", err)
	}
	t.console.begin()
	if confirmed {
		s.supervise(t, run.StartedAt)
	} else {
		_ = s.confirm(t, run.StartedAt)
	}
}
