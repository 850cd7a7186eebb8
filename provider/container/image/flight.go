//go:build linux

package image

import (
	"context"
	"sync"
)

// flights makes concurrent calls with one key share one piece of work, which
// goes on for as long as any of them waits.
type flights[T any] struct {
	mu     sync.Mutex
	active map[string]*flight[T]
}

type flight[T any] struct {
	waiters int
	cancel  context.CancelFunc
	done    chan struct{}
	result  T
	err     error
}

// do also reports whether the work was another caller's.
func (g *flights[T]) do(ctx context.Context, key string, work func(context.Context) (T, error)) (result T, joined bool, err error) {
	g.mu.Lock()
	f, joined := g.active[key]
	if !joined {
		detached, cancel := context.WithCancel(context.WithoutCancel(ctx))
		f = &flight[T]{cancel: cancel, done: make(chan struct{})}
		if g.active == nil {
			g.active = map[string]*flight[T]{}
		}
		g.active[key] = f
		go func() {
			defer close(f.done)
			f.result, f.err = work(detached)
			g.mu.Lock()
			defer g.mu.Unlock()
			g.end(key, f)
		}()
	}
	f.waiters++
	g.mu.Unlock()

	select {
	case <-f.done:
		return f.result, joined, f.err
	case <-ctx.Done():
		g.mu.Lock()
		defer g.mu.Unlock()
		if f.waiters--; f.waiters == 0 {
			g.end(key, f)
		}
		return result, joined, ctx.Err()
	}
}

func (g *flights[T]) end(key string, f *flight[T]) {
	f.cancel()
	if g.active[key] == f {
		delete(g.active, key)
	}
}
