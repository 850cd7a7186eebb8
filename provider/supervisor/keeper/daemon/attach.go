package daemon

import (
	"bytes"
	"errors"
	"sync"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

const (
	// maxBacklog is how far an attached client may fall behind the task.
	maxBacklog = 4 << 20
	// frameCost counts a frame's own memory against the backlog.
	frameCost = 64
)

var errFellBehind = errors.New("the client fell too far behind the container's output; the log has all of it")

// attachQueue queues a task's output for one attached client, so that the task never waits for it.
type attachQueue struct {
	wake chan struct{}

	mu      sync.Mutex
	frames  []keeper.OutputFrame
	backlog int
	ended   bool
}

func (q *attachQueue) push(stream provider.LogStream, data []byte) {
	if !q.enqueue(keeper.OutputFrame{Stream: stream, Data: bytes.Clone(data)}) {
		q.end(errFellBehind)
	}
}

func (q *attachQueue) end(reason error) {
	q.enqueue(keeper.OutputFrame{End: new(keeper.ReplyTo(reason))})
}

// enqueue reports whether there was room. There is always room for the last frame.
func (q *attachQueue) enqueue(frame keeper.OutputFrame) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ended || frame.End == nil && q.backlog > maxBacklog {
		return false
	}
	q.frames = append(q.frames, frame)
	q.backlog += frameCost + len(frame.Data)
	q.ended = frame.End != nil
	notify(q.wake)
	return true
}

func (q *attachQueue) take() []keeper.OutputFrame {
	q.mu.Lock()
	defer q.mu.Unlock()
	frames := q.frames
	q.frames, q.backlog = nil, 0
	return frames
}

// notify wakes the reader of a channel with a capacity of one, without blocking.
func notify(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// attach joins a client to a task until either ends.
func (s *server) attach(client *keeper.Conn, req *keeper.Request) {
	var queue *attachQueue
	t := s.runningTask(req.ID)
	if t != nil {
		queue = t.io.attach()
	}
	if queue == nil {
		_ = client.Encode(keeper.ReplyTo(provider.ErrNotRunning))
		return
	}
	defer t.io.detach(queue)
	if client.Encode(keeper.Reply{}) != nil {
		return
	}
	go func() {
		s.copyInput(t, client, req.Stdin)
		queue.end(nil)
	}()
	for range queue.wake {
		for _, frame := range queue.take() {
			if client.Encode(frame) != nil || frame.End != nil {
				return
			}
		}
	}
}

// copyInput passes a client's input to the task until the client goes.
func (s *server) copyInput(t *task, client *keeper.Conn, hasStdin bool) {
	stdio := t.io
	endInput := sync.OnceFunc(func() {
		// A keeper that stops leaves the input to the next.
		if hasStdin && stdio.inputOnce && !isClosed(s.stopping) {
			stdio.endInput()
			s.subscribers.publish(t.id)
		}
	})
	defer endInput()
	for {
		var frame keeper.InputFrame
		if client.Decode(&frame) != nil {
			return
		}
		if len(frame.Data) > 0 && stdio.input != nil {
			// As under a container runtime, input that nobody reads any more is dropped.
			_, _ = stdio.input.Write(frame.Data)
		}
		if frame.Width > 0 && frame.Height > 0 && stdio.master != nil {
			procio.Resize(stdio.master, provider.TerminalSize{Width: frame.Width, Height: frame.Height})
		}
		if frame.EOF {
			endInput()
		}
	}
}
