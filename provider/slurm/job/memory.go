//go:build linux

package job

import (
	"context"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	returnPeriod = 2 * time.Second
	// returnAfter is how much must have been allocated for a collection to be worth its time.
	returnAfter = 1 << 20
)

// returnMemory gives back what a start or a large copy has left free, as it counts against the pod's own.
func returnMemory(ctx context.Context) {
	allocated := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	for next := uint64(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(returnPeriod):
		}
		if metrics.Read(allocated); allocated[0].Value.Uint64() > next {
			next = allocated[0].Value.Uint64() + returnAfter
			runtime.GC() // pooled buffers outlast one collection
			debug.FreeOSMemory()
		}
	}
}
