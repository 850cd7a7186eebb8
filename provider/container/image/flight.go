//go:build linux

package image

import (
	"context"
	"sync"
)

// flights makes concurrent calls with one key share one piece of work, which
// goes on for as long as any of them waits.
type flights[T any] struct {
	// waitsForCleanUp makes the last caller that leaves wait until the work has cleaned up.
	waitsForCleanUp bool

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
		f.waiters--
		last := f.waiters == 0
		if last {
			g.end(key, f)
		}
		g.mu.Unlock()
		if last && g.waitsForCleanUp {
			<-f.done
		}
		return result, joined, ctx.Err()
	}
}

func (g *flights[T]) has(key string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.active[key] != nil
}

func (g *flights[T]) end(key string, f *flight[T]) {
	f.cancel()
	if g.active[key] == f {
		delete(g.active, key)
	}
}
