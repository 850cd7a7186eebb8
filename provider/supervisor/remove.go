package supervisor

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// forgetTimeout is how long a supervisor that is closing still waits for the keeper to forget runs.
const forgetTimeout = 5 * time.Second

// Remove implements provider.Provider. It does not wait for the keeper, which may hang.
// Runs that the keeper still has when the agent exits are strays to the next one.
func (s *Supervisor) Remove(_ context.Context, uid types.UID) error {
	p := s.find(uid)
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.Finished {
		return fmt.Errorf("pod %s has not finished", describe(p.Pod))
	}
	if err := s.runtime.RemoveLogs(p.Pod); err != nil {
		return err
	}
	if err := s.store.remove(uid); err != nil {
		return err
	}
	p.unsaved, p.lagging = false, false
	p.wakeAt(time.Time{})

	s.podsMu.Lock()
	delete(s.pods, uid)
	s.removing.Insert(uid)
	s.podsMu.Unlock()
	runs := p.allRunIDs()
	s.background(func() { s.forgetRuns(uid, runs) })
	return nil
}

// allRunIDs includes every earlier run: a crash or an error may have left any with the keeper.
func (r *record) allRunIDs() []string {
	var ids []string
	for name, h := range r.Containers {
		if latest := cmp.Or(h.Next, h.Current); latest != nil {
			for attempt := range latest.Attempt + 1 {
				ids = append(ids, runID(r.Pod.UID, name, attempt))
			}
		}
	}
	return ids
}

// forgetRuns has the keeper drop a removed pod's runs, and tries until it has.
func (s *Supervisor) forgetRuns(uid types.UID, ids []string) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(s.life))
	defer cancel()
	defer context.AfterFunc(s.life, func() { time.AfterFunc(forgetTimeout, cancel) })()
	for failures := 0; len(ids) > 0; {
		err := s.keeper.Remove(ctx, ids[0])
		if err == nil {
			ids = ids[1:]
			continue
		}
		if failures == 0 {
			s.log.Warn("the keeper still has records of a removed pod; retrying", "uid", uid, "error", err)
		}
		if !sleep(s.life, doubled(firstRetry, failures, slowestRetry)) {
			return
		}
		failures++
	}
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	s.removing.Delete(uid)
}

func (s *Supervisor) isRemoving(uid types.UID) bool {
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	return s.removing.Has(uid)
}
