package procio

import (
	"bytes"
	"errors"
	"sync"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// maxBacklog is how far an attached client may fall behind the container.
	maxBacklog = 4 << 20
	// chunkCost counts a chunk's own memory against the backlog.
	chunkCost = 64
)

var errFellBehind = errors.New("the client fell too far behind the container's output; the log has all of it")

// Fanout passes a container's output to its attached clients, so that the container never waits
// for one. Its zero value is ready to use.
type Fanout struct {
	mu     sync.Mutex
	queues map[*Queue]struct{}
	ended  bool
}

// Write queues a copy of data for each client.
func (f *Fanout) Write(stream provider.LogStream, data []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for queue := range f.queues {
		queue.push(chunk{stream: stream, data: bytes.Clone(data)})
	}
}

// End ends every client's Queue.
func (f *Fanout) End(reason error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.ended = true
	for queue := range f.queues {
		queue.End(reason)
	}
}

// Attach adds a client. It returns nil after End.
func (f *Fanout) Attach() *Queue {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ended {
		return nil
	}
	if f.queues == nil {
		f.queues = map[*Queue]struct{}{}
	}
	queue := &Queue{wake: make(chan struct{}, 1)}
	f.queues[queue] = struct{}{}
	return queue
}

// Detach removes a client.
func (f *Fanout) Detach(queue *Queue) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.queues, queue)
}

// chunk is a piece of output or, as the last one, the reason why no more follows.
type chunk struct {
	stream provider.LogStream
	data   []byte
	last   bool
	reason error
}

// Queue holds the output that one client has yet to get.
type Queue struct {
	wake chan struct{}

	mu      sync.Mutex
	chunks  []chunk
	backlog int
	ended   bool
}

// End makes Copy return the reason, once it has passed on what is queued.
func (q *Queue) End(reason error) { q.push(chunk{last: true, reason: reason}) }

// Copy passes on the output until write fails, the queue ends or the client is too far behind.
func (q *Queue) Copy(write func(provider.LogStream, []byte) error) error {
	for {
		<-q.wake
		for _, next := range q.take() {
			if next.last {
				return next.reason
			}
			if err := write(next.stream, next.data); err != nil {
				return err
			}
		}
	}
}

func (q *Queue) push(next chunk) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ended {
		return
	}
	if !next.last && q.backlog > maxBacklog {
		next = chunk{last: true, reason: errFellBehind}
	}
	q.chunks = append(q.chunks, next)
	q.backlog += chunkCost + len(next.data)
	q.ended = next.last
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

func (q *Queue) take() []chunk {
	q.mu.Lock()
	defer q.mu.Unlock()
	chunks := q.chunks
	q.chunks = nil
	q.backlog = 0
	return chunks
}
