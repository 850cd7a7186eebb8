package supervisor

import (
	"context"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// longestTurn is how long work keeps its place in a gate. What takes longer is
// waiting for something other than the processor, such as a CNI plugin's server.
const longestTurn = time.Second

// gate lets a few pods at a time do one kind of work, in the order in which they
// came. In a burst the first are then done early, instead of all at the end.
type gate struct {
	places *semaphore.Weighted
}

// gates has none for a pull or a hook, which may take any time.
type gates struct {
	startSandbox, launch, remove, stopSandbox gate
}

func newGates() gates {
	// More than one a core, as the work also waits for the disk and the kernel.
	places := int64(3 * runtime.GOMAXPROCS(0))
	return gates{newGate(places), newGate(places), newGate(places), newGate(places)}
}

func newGate(places int64) gate { return gate{semaphore.NewWeighted(places)} }

func (g gate) enter(ctx context.Context) (leave func(), err error) {
	if err := g.places.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	release := sync.OnceFunc(func() { g.places.Release(1) })
	overdue := time.AfterFunc(longestTurn, release)
	return func() {
		overdue.Stop()
		release()
	}, nil
}

// around makes the whole of a job take its turn.
func (g gate) around(do work) work {
	return func(ctx context.Context) (func(), error) {
		leave, err := g.enter(ctx)
		if err != nil {
			return nil, err
		}
		defer leave()
		return do(ctx)
	}
}
