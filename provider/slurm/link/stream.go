package link

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"golang.org/x/crypto/ssh"

	"github.com/vkubelet/vkubelet/provider"
)

// stream is one end of a call's channel.
type stream struct {
	channel ssh.Channel
	// life ends when the channel has closed, and every notice is taken in.
	life context.Context
	// ended and connected are closed by the notices of their names.
	ended, connected chan struct{}
	// sizes holds the latest size only, because a notice that waited would hold up the whole link.
	sizes chan provider.TerminalSize
	// peerRead is the count of the latest noticeRead, and peerProgress is filled at each.
	peerRead     atomic.Int64
	peerProgress chan struct{}
	// aborted keeps the end of the data from being announced.
	aborted atomic.Bool
	// outcome may be read once life has ended.
	outcome error

	// writing is needed because the library's channel takes one writer at a time.
	writing sync.Mutex
}

func newStream(channel ssh.Channel, notices <-chan *ssh.Request) *stream {
	life, end := context.WithCancel(context.Background())
	s := &stream{
		channel: channel, life: life, outcome: ErrBroken,
		ended: make(chan struct{}), connected: make(chan struct{}), sizes: make(chan provider.TerminalSize, 1),
		peerProgress: make(chan struct{}, 1),
	}
	go func() {
		defer end()
		defer close(s.sizes)
		for notice := range notices {
			s.take(notice)
			_ = notice.Reply(false, nil) // No notice of this version asks for a reply.
		}
	}()
	return s
}

func (s *stream) take(notice *ssh.Request) {
	switch notice.Type {
	case noticeEnd:
		closeOnce(s.ended)
	case noticeConnected:
		closeOnce(s.connected)
	case noticeResize:
		var size provider.TerminalSize
		if json.Unmarshal(notice.Payload, &size) == nil {
			select {
			case <-s.sizes:
			default:
			}
			s.sizes <- size
		}
	case noticeRead:
		var count int64
		if json.Unmarshal(notice.Payload, &count) == nil {
			s.peerRead.Store(count)
			select {
			case s.peerProgress <- struct{}{}:
			default:
			}
		}
	case noticeResult:
		var r result
		if json.Unmarshal(notice.Payload, &r) == nil {
			s.outcome = r.err()
		}
	}
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}

// closeOnce is for a channel that one goroutine closes.
func closeOnce(signal chan struct{}) {
	if !isClosed(signal) {
		close(signal)
	}
}

func notify[T any](s *stream, notice string, content T) error {
	payload, err := json.Marshal(content)
	if err == nil {
		_, err = s.channel.SendRequest(notice, false, payload)
	}
	return err
}

// Read returns io.EOF only if the other end has said that it sent everything.
func (s *stream) Read(p []byte) (int, error) {
	n, err := s.channel.Read(p)
	if err == nil {
		return n, nil
	}
	if !errors.Is(err, io.EOF) {
		return n, ErrBroken
	}
	select {
	case <-s.ended:
	case <-s.life.Done():
	}
	if isClosed(s.ended) {
		return n, io.EOF
	}
	return n, cmp.Or(s.outcome, io.EOF)
}

func (s *stream) Write(p []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	n, err := s.channel.Write(p)
	if err != nil {
		return n, io.ErrClosedPipe
	}
	return n, nil
}

// CloseWrite ends this direction only.
func (s *stream) CloseWrite() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.aborted.Load() {
		return io.ErrClosedPipe
	}
	if _, err := s.channel.SendRequest(noticeEnd, false, nil); err != nil {
		return err
	}
	return s.channel.CloseWrite()
}

// Close cancels the call, unless it has ended. It does not wait for a link that is stuck.
func (s *stream) Close() error {
	if s.life.Err() == nil {
		go func() { _ = s.channel.Close() }()
	}
	return nil
}

// wait returns the call's result.
func (s *stream) wait(ctx context.Context) error {
	select {
	case <-s.life.Done():
		return s.outcome
	case <-ctx.Done():
		return ctx.Err()
	}
}

// awaitConnected returns once a dial has reached its port. Otherwise the call is over.
func (s *stream) awaitConnected(ctx context.Context) error {
	select {
	case <-s.connected:
	case <-s.life.Done():
	case <-ctx.Done():
		return errors.Join(ctx.Err(), s.Close())
	}
	if !isClosed(s.connected) {
		return cmp.Or(s.outcome, ErrBroken)
	}
	return nil
}

// relay joins a client to the call, and returns the result once all output is written. It closes the
// stream, and nothing is written after it has returned.
func (s *stream) relay(ctx context.Context, client provider.Streams) error {
	if client.Stdin != nil {
		go func() {
			_, _ = io.Copy(s, client.Stdin)
			_ = s.CloseWrite()
		}()
	}
	if client.Resize != nil {
		go s.sendSizes(client.Resize)
	}

	var out outputs
	defer out.close()
	// The other end is told first, since out waits for a write that the client may be slow to take.
	defer s.Close()
	copied := make(chan error, 2)
	go func() { copied <- out.copy(client.Stdout, s.channel) }()
	go func() { copied <- out.copy(client.Stderr, s.channel.Stderr()) }()
	for range 2 {
		select {
		case err := <-copied:
			if err != nil {
				return err
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return s.wait(ctx)
}

func (s *stream) sendSizes(sizes <-chan provider.TerminalSize) {
	for {
		select {
		case size, open := <-sizes:
			if !open || notify(s, noticeResize, size) != nil {
				return
			}
		case <-s.life.Done():
			return
		}
	}
}

// outputs writes to a client's writers, one at a time, until it is closed.
type outputs struct {
	mu     sync.Mutex
	closed bool
}

// copy returns the writer's error only. Whether the output was whole, the result says.
func (o *outputs) copy(to io.Writer, from io.Reader) error {
	if to == nil {
		to = io.Discard
	}
	buffer := make([]byte, 32<<10)
	for {
		n, _ := from.Read(buffer) // A channel gives nothing only at its end.
		if n == 0 {
			return nil
		}
		if err := o.write(to, buffer[:n]); err != nil {
			return err
		}
	}
}

func (o *outputs) write(to io.Writer, p []byte) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		return io.ErrClosedPipe
	}
	_, err := to.Write(p)
	return err
}

func (o *outputs) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.closed = true
}
