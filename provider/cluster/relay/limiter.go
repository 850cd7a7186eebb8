package relay

import "sync"

// Limiter bounds what is held at once, by each key and in all.
type Limiter[Key comparable] struct {
	each, all int

	mu    sync.Mutex
	held  map[Key]int
	total int
}

// NewLimiter returns one of which nothing is held.
func NewLimiter[Key comparable](each, all int) *Limiter[Key] {
	return &Limiter[Key]{each: each, all: all, held: map[Key]int{}}
}

// Acquire never waits. release may be called more than once.
func (l *Limiter[Key]) Acquire(key Key) (release func(), ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.held[key] >= l.each || l.total >= l.all {
		return nil, false
	}
	l.held[key]++
	l.total++
	return sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.total--
		if l.held[key]--; l.held[key] == 0 {
			delete(l.held, key)
		}
	}), true
}
