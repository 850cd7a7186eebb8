package registry

import (
	"context"
	"sync"
)

// Flights makes concurrent calls with one key share one piece of work, which
// goes on for as long as any of them waits.
type Flights[T any] struct {
	// WaitsForCleanUp makes the last caller that leaves wait until the work has cleaned up.
	WaitsForCleanUp bool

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

// Do also reports whether the work was another caller's.
func (g *Flights[T]) Do(ctx context.Context, key string, work func(context.Context) (T, error)) (result T, joined bool, err error) {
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
		if last && g.WaitsForCleanUp {
			<-f.done
		}
		return result, joined, ctx.Err()
	}
}

// Waiters counts the calls of Do that are under way.
func (g *Flights[T]) Waiters() (n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, f := range g.active {
		n += f.waiters
	}
	return n
}

// Has reports whether the key's work is under way.
func (g *Flights[T]) Has(key string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.active[key] != nil
}

func (g *Flights[T]) end(key string, f *flight[T]) {
	f.cancel()
	if g.active[key] == f {
		delete(g.active, key)
	}
}
