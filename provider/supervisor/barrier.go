package supervisor

import "context"

// startBarrier is a point that a container's start passes only after the start before it.
// plan starts a pod's containers together, so that they share steps and saves, and
// barriers keep them in the order of the spec.
type startBarrier struct {
	// previous ends when the earlier start has passed, and passed when this one has.
	previous, passed context.Context
	markPassed       context.CancelFunc
}

// newStartBarrier takes nil for a start that follows none.
func newStartBarrier(after *startBarrier) *startBarrier {
	b := &startBarrier{}
	b.passed, b.markPassed = context.WithCancel(context.Background())
	if after != nil {
		b.previous = after.passed
	}
	return b
}

// blocked reports whether the earlier start has yet to pass.
func (b *startBarrier) blocked() bool {
	return b != nil && b.previous != nil && b.previous.Err() == nil
}

// wait returns once the earlier start has passed.
func (b *startBarrier) wait(ctx context.Context) error {
	if b.blocked() {
		select {
		case <-b.previous.Done():
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// pass lets the next start go on. If this one failed early, the next still waits for the earlier ones.
func (b *startBarrier) pass() {
	if b.blocked() {
		context.AfterFunc(b.previous, b.markPassed)
	} else {
		b.markPassed()
	}
}
