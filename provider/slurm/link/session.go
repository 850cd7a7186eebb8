package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sync/semaphore"
)

const (
	keepAlivePeriod = 10 * time.Second
	// deadAfter is how long the other end may be silent, or take no data.
	deadAfter = 35 * time.Second
	// lingerTimeout is how long a link that is closed in good order lets its calls finish.
	lingerTimeout = 10 * time.Second
	// maxCalls bounds the calls that one end has under way in each direction. Each may buffer 2 MiB.
	maxCalls = 1024
)

// watchedConn fails when the other end is dead. A busy one is not, however late its keepalives come.
type watchedConn struct {
	net.Conn
	reader io.Reader
}

func (c *watchedConn) Read(p []byte) (int, error) {
	_ = c.SetReadDeadline(time.Now().Add(deadAfter)) // It fails only where the read does.
	return c.reader.Read(p)
}

func (c *watchedConn) Write(p []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(deadAfter))
	n, err := c.Conn.Write(p)
	if err != nil {
		_ = c.Close()
	}
	return n, err
}

// session is what both ends of a link have in common.
type session struct {
	conn     ssh.Conn
	incoming <-chan ssh.NewChannel
	// life ends with the connection.
	life context.Context
	end  context.CancelFunc
	// made and served count the calls under way.
	made, served *semaphore.Weighted
	closing      atomic.Bool
	// conns counts the calls that are a [Conn].
	conns atomic.Int64
}

func newSession(conn ssh.Conn, incoming <-chan ssh.NewChannel, requests <-chan *ssh.Request) *session {
	s := &session{conn: conn, incoming: incoming, made: semaphore.NewWeighted(maxCalls), served: semaphore.NewWeighted(maxCalls)}
	s.life, s.end = context.WithCancel(context.Background())
	go func() {
		defer s.end()
		ssh.DiscardRequests(requests) // A refusal answers a keepalive too.
	}()
	go s.keepAlive()
	return s
}

func (s *session) keepAlive() {
	for {
		select {
		case <-s.life.Done():
			return
		case <-time.After(keepAlivePeriod):
			s.ping()
		}
	}
}

// ping returns once the other end has read all that was sent before, or the link has ended.
func (s *session) ping() { _, _, _ = s.conn.SendRequest(requestKeepAlive, true, nil) }

func (s *session) abort() {
	_ = s.conn.Close()
	s.end()
}

// shutDown lets the calls under way finish first. The last lines of a log and the exit of an
// attached container are on their way just when a job ends.
func (s *session) shutDown() {
	if s.closing.Swap(true) {
		<-s.life.Done()
		return
	}
	defer s.abort()
	timer := time.AfterFunc(lingerTimeout, s.abort)
	defer timer.Stop()
	// While either waits, it admits no new call.
	if s.made.Acquire(s.life, maxCalls) == nil && s.served.Acquire(s.life, maxCalls) == nil {
		// A socket that is closed with unread data is reset, and the other end may lose what it has not read.
		s.ping()
	}
}

// handler answers one call. Its context ends when the caller leaves.
type handler func(ctx context.Context, s *stream) error

// serve answers calls, at most limit at once, until the link ends.
func (s *session) serve(limit int64, handlers map[string]handler) {
	slots := semaphore.NewWeighted(limit)
	for call := range s.incoming {
		handle, known := handlers[call.ChannelType()]
		switch {
		case !known:
			_ = call.Reject(ssh.UnknownChannelType, "unknown call")
		case !slots.TryAcquire(1):
			_ = call.Reject(ssh.ResourceShortage, tooManyCalls(limit))
		case !s.served.TryAcquire(1):
			slots.Release(1)
			_ = call.Reject(ssh.ConnectionFailed, "the link is closing")
		default:
			go func() {
				defer slots.Release(1)
				defer s.served.Release(1)
				answer(call, handle)
			}()
		}
	}
}

func tooManyCalls(limit int64) string {
	return fmt.Sprintf("one job's link carries at most %d streams at once", limit)
}

func answer(call ssh.NewChannel, handle handler) {
	channel, notices, err := call.Accept()
	if err != nil {
		return
	}
	s := newStream(channel, notices)
	_ = notify(s, noticeResult, resultOf(handle(s.life, s))) // It fails only if the caller is gone.
	_ = channel.Close()
}

// withRequest makes a handler of a function that takes the call's request.
func withRequest[T any](limit int, handle func(context.Context, *stream, *T) error) handler {
	return func(ctx context.Context, s *stream) error {
		request, err := readMessage[T](s, limit)
		if err != nil {
			return err
		}
		return handle(ctx, s, request)
	}
}

// begin starts a call, and returns at once if ctx ends first. The caller closes the stream.
func begin[T any](ctx context.Context, s *session, name string, request T, limit int) (*stream, error) {
	message, err := encodeMessage(request, limit)
	if err != nil {
		return nil, err
	}
	if !s.made.TryAcquire(1) {
		if s.closing.Load() {
			return nil, ErrBroken
		}
		return nil, errors.New(tooManyCalls(maxCalls))
	}
	opened := make(chan *stream)
	failed := make(chan error, 1)
	go func() {
		channel, notices, err := s.conn.OpenChannel(name, nil)
		if err != nil {
			s.made.Release(1)
			failed <- whyRefused(name, err)
			return
		}
		call := newStream(channel, notices)
		context.AfterFunc(call.life, func() { s.made.Release(1) })
		stop := context.AfterFunc(ctx, func() { _ = call.Close() })
		_, _ = call.Write(message) // If it fails, the result or its absence says why.
		stop()
		select {
		case opened <- call:
		case <-ctx.Done():
			_ = call.Close()
		}
	}()
	select {
	case call := <-opened:
		return call, nil
	case err := <-failed:
		return nil, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func whyRefused(name string, err error) error {
	refusal, ok := errors.AsType[*ssh.OpenChannelError](err)
	switch {
	case !ok || refusal.Reason == ssh.ConnectionFailed:
		return ErrBroken
	case refusal.Reason == ssh.UnknownChannelType:
		return fmt.Errorf("the other end of the link is a version without %q: %w", name, errors.ErrUnsupported)
	}
	return errors.New(refusal.Message)
}

// tell makes a call that has no output.
func tell[T any](ctx context.Context, s *session, name string, request T, limit int) error {
	call, err := begin(ctx, s, name, request, limit)
	if err != nil {
		return err
	}
	defer call.Close()
	return call.wait(ctx)
}

// ask makes a call whose output is one message.
func ask[T any](ctx context.Context, s *session, name string, limit int) (*T, error) {
	call, err := begin(ctx, s, name, emptyRequest{}, maxRequestSize)
	if err != nil {
		return nil, err
	}
	defer call.Close()
	var reply *T
	read := make(chan error, 1)
	go func() {
		var err error
		reply, err = readMessage[T](call, limit)
		read <- err
	}()
	select {
	case err := <-read:
		return reply, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
