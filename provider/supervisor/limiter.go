package supervisor

import (
	"context"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// slotTimeout is how long an operation keeps its slot. One that takes longer is waiting
// for something other than the processor, such as a CNI plugin's server.
const slotTimeout = time.Second

// burstLimiter lets a few pods at a time do one kind of operation, in order of arrival.
// In a burst the first pods are then done early, instead of all of them at the end.
type burstLimiter struct {
	slots *semaphore.Weighted
}

// limiters has none for a pull or a hook, which may take any time.
type limiters struct {
	startSandbox, launch, remove, stopSandbox burstLimiter
}

func newLimiters() limiters {
	// There is more than one slot a core, as operations also wait for the disk and the kernel.
	slots := int64(3 * runtime.GOMAXPROCS(0))
	return limiters{newBurstLimiter(slots), newBurstLimiter(slots), newBurstLimiter(slots), newBurstLimiter(slots)}
}

func newBurstLimiter(slots int64) burstLimiter { return burstLimiter{semaphore.NewWeighted(slots)} }

func (l burstLimiter) acquire(ctx context.Context) (release func(), err error) {
	if err := l.slots.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	releaseOnce := sync.OnceFunc(func() { l.slots.Release(1) })
	timeout := time.AfterFunc(slotTimeout, releaseOnce)
	return func() {
		timeout.Stop()
		releaseOnce()
	}, nil
}

// limit makes the whole of an operation hold a slot.
func (l burstLimiter) limit(do opFunc) opFunc {
	return func(ctx context.Context) (func(), error) {
		release, err := l.acquire(ctx)
		if err != nil {
			return nil, err
		}
		defer release()
		return do(ctx)
	}
}
