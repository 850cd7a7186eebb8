package keeper

import (
	"bytes"
	"errors"
	"sync"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// maxBacklog is how far an attached client may fall behind the task.
	maxBacklog = 4 << 20
	// frameCost counts a frame's own memory against the backlog.
	frameCost = 64
)

var errFellBehind = errors.New("the client fell too far behind the container's output; the log has all of it")

// watcher queues a task's output for one attached client, so that the task
// never waits for it.
type watcher struct {
	wake chan struct{}

	mu      sync.Mutex
	frames  []outputFrame
	backlog int
	ended   bool
}

func (w *watcher) push(stream provider.LogStream, data []byte) {
	if !w.enqueue(outputFrame{Stream: stream, Data: bytes.Clone(data)}) {
		w.end(errFellBehind)
	}
}

func (w *watcher) end(reason error) { w.enqueue(outputFrame{End: new(replyTo(reason))}) }

// enqueue reports whether there was room. There always is for the last frame.
func (w *watcher) enqueue(frame outputFrame) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ended || frame.End == nil && w.backlog > maxBacklog {
		return false
	}
	w.frames = append(w.frames, frame)
	w.backlog += frameCost + len(frame.Data)
	w.ended = frame.End != nil
	nudge(w.wake)
	return true
}

func (w *watcher) take() []outputFrame {
	w.mu.Lock()
	defer w.mu.Unlock()
	frames := w.frames
	w.frames, w.backlog = nil, 0
	return frames
}

// nudge wakes the reader of a channel with room for one, without waiting.
func nudge(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// attach joins a client to a task until either ends.
func (s *server) attach(client *link, req *request) {
	var w *watcher
	t := s.runningTask(req.ID)
	if t != nil {
		w = t.console.watch()
	}
	if w == nil {
		_ = client.Encode(replyTo(provider.ErrNotRunning))
		return
	}
	defer t.console.unwatch(w)
	if client.Encode(reply{}) != nil {
		return
	}
	go func() {
		s.feed(t, client, req.Stdin)
		w.end(nil)
	}()
	for range w.wake {
		for _, frame := range w.take() {
			if client.Encode(frame) != nil || frame.End != nil {
				return
			}
		}
	}
}

// feed passes a client's input to the task until the client goes.
func (s *server) feed(t *task, client *link, hasStdin bool) {
	console := t.console
	endInput := sync.OnceFunc(func() {
		// A keeper that stops leaves the input to the next.
		if hasStdin && console.inputOnce && !isClosed(s.stopping) {
			console.endInput()
			s.subscribers.publish(t.id)
		}
	})
	defer endInput()
	for {
		var frame inputFrame
		if client.Decode(&frame) != nil {
			return
		}
		if len(frame.Data) > 0 && console.input != nil {
			// As under a container runtime, input that nobody reads any more is dropped.
			_, _ = console.input.Write(frame.Data)
		}
		if frame.Width > 0 && frame.Height > 0 && console.master != nil {
			resize(console.master, provider.TerminalSize{Width: frame.Width, Height: frame.Height})
		}
		if frame.EOF {
			endInput()
		}
	}
}
