package supervisor

import (
	"context"
	"slices"
	"time"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Suspend implements provider.Suspender. Critical pods, such as the network's, stop
// after the others and have the last sixth of the time.
func (s *Supervisor) Suspend(ctx context.Context, by time.Time) error {
	s.suspended.Store(true)
	s.observer.NodeChanged()
	ordinaryBy := by.Add(-time.Until(by) / 6)
	// One pod that even SIGKILL cannot end must not take the critical ones' turn.
	ordinary, cancel := context.WithDeadline(ctx, ordinaryBy.Add(2*shortestGrace))
	defer cancel()
	_ = s.suspend(ordinary, false, ordinaryBy) // the second round waits for these too
	return s.suspend(ctx, true, by)
}

func (s *Supervisor) suspend(ctx context.Context, critical bool, by time.Time) error {
	var chosen []*pod
	for _, p := range s.all() {
		p.mu.Lock()
		if critical || !podspec.IsCritical(p.Pod) {
			p.suspend(by)
			chosen = append(chosen, p)
		}
		p.mu.Unlock()
	}
	for slices.ContainsFunc(chosen, (*pod).busy) {
		select {
		case <-s.stepped:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (p *pod) suspend(by time.Time) {
	by = earlier(p.steadyDeadline(by), p.now().Add(gracePeriod(p.Pod)))
	switch {
	case p.ending():
		beginEnd{by}.apply(p)
	case p.suspendBy.IsZero():
		p.suspendBy = by
	}
	p.observer.PodChanged(p.Pod.UID)
}

func (p *pod) busy() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for j, state := range p.jobs {
		if state.running && (j.kind == jobStart || j.kind == jobRemove) {
			return true
		}
	}
	return p.anyAlive() || p.ending() && !p.Finished
}
