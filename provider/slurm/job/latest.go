//go:build linux

package job

import (
	"context"
	"sync"
	"time"
)

// latest holds a value that is replaced whole, for readers that may skip versions.
type latest[T comparable] struct {
	mu      sync.Mutex
	value   T
	changed chan struct{}
}

func newLatest[T comparable](value T) *latest[T] {
	return &latest[T]{value: value, changed: make(chan struct{})}
}

// watch returns the value, and a channel that is closed when it is replaced.
func (l *latest[T]) watch() (T, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.value, l.changed
}

func (l *latest[T]) get() T {
	value, _ := l.watch()
	return value
}

func (l *latest[T]) set(value T) { l.update(func(T) T { return value }) }

func (l *latest[T]) update(next func(T) T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if value := next(l.value); value != l.value {
		l.value = value
		close(l.changed)
		l.changed = make(chan struct{})
	}
}

// await reports whether the value has met the condition before ctx ended or the timeout passed.
func (l *latest[T]) await(ctx context.Context, timeout time.Duration, condition func(T) bool) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		value, changed := l.watch()
		if condition(value) {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

// poke fills a channel that has room for one.
func poke(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
