package keeper

import (
	"runtime"
	"runtime/debug"
	"time"
)

const (
	// gcPercent is low because most of the keeper's heap never changes.
	gcPercent = 50
	// trimDelay is how long after the last start or end the keeper gives memory back.
	trimDelay = 2 * time.Second
)

func spareMemory() {
	debug.SetGCPercent(gcPercent)
	runtime.MemProfileRate = 0
}

// trim gives back at once what the runtime would over many minutes. Pooled buffers
// outlast one collection.
func trim() {
	runtime.GC()
	debug.FreeOSMemory()
}
