package server

import (
	"context"
	"sync"
)

// broadcast lets any number of goroutines wait for a condition. Its zero value is ready for use.
type broadcast struct {
	mu   sync.Mutex
	next chan struct{}
}

// notify has each waiter test its condition again.
func (b *broadcast) notify() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}

// await reports whether the condition held before ctx ended.
func (b *broadcast) await(ctx context.Context, condition func() bool) bool {
	for {
		b.mu.Lock()
		if b.next == nil {
			b.next = make(chan struct{})
		}
		next := b.next
		b.mu.Unlock()
		if condition() {
			return true
		}
		select {
		case <-next:
		case <-ctx.Done():
			return false
		}
	}
}
