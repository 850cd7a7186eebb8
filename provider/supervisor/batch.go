package supervisor

import (
	"context"
	"sync/atomic"
	"time"
)

// A step and a save each cost in proportion to the pod's containers. With one of each for
// every container, a large pod's start would be quadratic. So plan starts its containers
// together, they keep their order among themselves, and they share steps and saves.
const (
	// A pod with batchJobs jobs in flight waits batchDelay for each of its containers
	// before a step or a save.
	batchJobs  = 4
	batchDelay = 2 * time.Millisecond
)

// batcher delays a pod's steps while it has much in flight. It needs no lock.
type batcher struct {
	jobs, members atomic.Int32
	waiting       atomic.Bool
}

func (b *batcher) delay() time.Duration {
	if b.jobs.Load() < batchJobs {
		return 0
	}
	return time.Duration(b.members.Load()) * batchDelay
}

// requestStep asks for another Sync or Stop.
func (p *pod) requestStep() {
	delay := p.batcher.delay()
	if delay == 0 {
		p.observer.PodChanged(p.uid)
	} else if !p.batcher.waiting.Swap(true) {
		time.AfterFunc(delay, func() {
			p.batcher.waiting.Store(false)
			p.observer.PodChanged(p.uid)
		})
	}
}

// milestone is a point that a container's start passes only after the start before it.
type milestone struct {
	// previous and reached end when the earlier start and this one have passed.
	previous, reached context.Context
	markReached       context.CancelFunc
}

// newMilestone takes nil for a start that follows none.
func newMilestone(after *milestone) *milestone {
	m := &milestone{}
	m.reached, m.markReached = context.WithCancel(context.Background())
	if after != nil {
		m.previous = after.reached
	}
	return m
}

// queued reports whether the earlier start has yet to pass.
func (m *milestone) queued() bool { return m != nil && m.previous != nil && m.previous.Err() == nil }

func (m *milestone) awaitTurn(ctx context.Context) error {
	if m.queued() {
		select {
		case <-m.previous.Done():
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// pass lets the next start go on. One that gave up early lets nobody overtake the earlier ones.
func (m *milestone) pass() {
	if m.queued() {
		context.AfterFunc(m.previous, m.markReached)
	} else {
		m.markReached()
	}
}
