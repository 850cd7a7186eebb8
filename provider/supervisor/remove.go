package supervisor

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// forgetTimeout is how long a Supervisor that is closing still waits for the runtime to forget runs.
const forgetTimeout = 5 * time.Second

// Remove deletes all that is left of a finished pod, its logs included. It does not wait
// for the runtime to forget the pod's runs: those that are left when Run returns are
// orphans to the next Supervisor.
func (s *Supervisor) Remove(_ context.Context, uid types.UID) error {
	w := s.worker(uid)
	if w == nil {
		return nil
	}
	w.mu.Lock()
	pod, finished := w.checkpoint.Pod, w.checkpoint.Finished
	w.mu.Unlock()
	if !finished {
		return fmt.Errorf("pod %s has not finished", formatPod(pod))
	}
	if err := s.runtime.RemoveLogs(pod); err != nil {
		return err
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	if err := s.store.remove(uid); err != nil {
		return err
	}
	w.removed = true
	w.stopTimer()

	s.mu.Lock()
	delete(s.workers, uid)
	s.removing.Insert(uid)
	s.mu.Unlock()
	runs := w.checkpoint.allRunIDs()
	s.background(func() { s.forgetRuns(uid, runs) })
	return nil
}

// allRunIDs includes every earlier run: a crash or an error may have left any with the runtime.
func (c *podCheckpoint) allRunIDs() []string {
	var ids []string
	for name, history := range c.Containers {
		if latest := cmp.Or(history.Next, history.Current); latest != nil {
			for attempt := range latest.Attempt + 1 {
				ids = append(ids, runID(c.Pod.UID, name, attempt))
			}
		}
	}
	return ids
}

// forgetRuns has the runtime drop a removed pod's runs, and tries until it has.
func (s *Supervisor) forgetRuns(uid types.UID, ids []string) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(s.lifetime))
	defer cancel()
	defer context.AfterFunc(s.lifetime, func() { time.AfterFunc(forgetTimeout, cancel) })()
	for failures := 0; len(ids) > 0; {
		err := s.runtime.Forget(ctx, ids[0])
		if err == nil {
			ids = ids[1:]
			continue
		}
		if failures == 0 {
			s.log.Warn("the runtime still has records of a removed pod; retrying", "uid", uid, "error", err)
		}
		if !sleep(s.lifetime, retryDelay(initialRetryDelay, maxRetryDelay, failures)) {
			return
		}
		failures++
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removing.Delete(uid)
}

func (s *Supervisor) isRemoving(uid types.UID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.removing.Has(uid)
}
