//go:build linux

package job

import (
	"bytes"
	"io"
	"sync"
	"time"
)

const (
	maxOutputSize   = 1 << 20
	maxQueuedWrites = 256
	flushTimeout    = 2 * time.Second

	outputFull = "\nthe rest of this job's own log is left out\n"
)

// output carries the log of both processes to Slurm's output file. That is in the shared folder,
// so no writer waits for it: what does not fit is dropped.
type output struct {
	// A nil entry ends the queue, and closes flushed.
	queue   chan []byte
	flushed chan struct{}

	mu   sync.Mutex
	size int
}

func newOutput(file io.Writer) *output {
	o := &output{queue: make(chan []byte, maxQueuedWrites), flushed: make(chan struct{})}
	go func() {
		defer close(o.flushed)
		for data := range o.queue {
			if data == nil {
				return
			}
			_, _ = file.Write(data) // there is nowhere to say that it failed
		}
	}()
	return o
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(p) == 0 || o.size > maxOutputSize {
		return len(p), nil
	}
	data := bytes.Clone(p)
	if o.size+len(p) > maxOutputSize {
		data = []byte(outputFull)
	}
	select {
	case o.queue <- data:
		o.size += len(p)
	default:
	}
	return len(p), nil
}

// flush waits a moment for what is queued. Nothing is written after it.
func (o *output) flush() {
	go func() { o.queue <- nil }()
	select {
	case <-o.flushed:
	case <-time.After(flushTimeout):
	}
}
