package cli

import (
	"context"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// gcPercent is half Go's default, as most of the agent's heap is a cache that seldom changes.
const gcPercent = 50

const (
	calmPeriod = 5 * time.Second
	// A burst allocates at least burstBytes, and is over when a period allocates less than calmBytes.
	burstBytes, calmBytes = 4 << 20, 512 << 10
)

// returnMemory releases to the OS the memory that a burst of work left free. On an idle
// node the runtime would hold it for minutes.
func returnMemory(ctx context.Context) {
	allocated := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	var atRelease, atTick uint64
	wait.UntilWithContext(ctx, func(context.Context) {
		metrics.Read(allocated)
		now := allocated[0].Value.Uint64()
		if now-atRelease > burstBytes && now-atTick < calmBytes {
			runtime.GC() // pooled buffers outlast one collection
			debug.FreeOSMemory()
			atRelease = now
		}
		atTick = now
	}, calmPeriod)
}
