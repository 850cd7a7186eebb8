// Package tunnel carries many TCP connections over one, with yamux. It links an agent to
// the gateway, and to the relay in a remote cluster.
//
// Either end opens a stream with a request, which the other accepts or refuses. Each stream
// has a window of its own, so one that is not read holds up no other. Nor does a busy one on a slow path.
package tunnel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/libp2p/go-yamux/v5"
	"golang.org/x/sync/semaphore"
)

const (
	// Each end pings at every pingPeriod, and gives the session up when nothing has come for maxSilence.
	pingPeriod, maxSilence = 5 * time.Second, 15 * time.Second
	// requestTimeout is how long a new stream may take to send its request.
	requestTimeout = 30 * time.Second
	// maxUnread is the most streams whose requests are awaited at once, before any handler's limits apply. The opener of another waits.
	maxUnread = 64
	// MaxStreams is the most streams that the other end of a session can hold open.
	MaxStreams = 8192
)

// Session is one end of a tunnel.
type Session struct {
	mux   *yamux.Session
	ctx   context.Context
	pacer *pacer
	// echoing is closed once the other end's first stream, which is for its probes, has been accepted.
	echoing chan struct{}
}

// Client starts the session of the end that dialled. It owns conn from then on.
func Client(conn net.Conn, budget *Budget) *Session { return newSession(yamux.Client, conn, budget) }

// Server starts the session of the end that accepted. It owns conn from then on.
func Server(conn net.Conn, budget *Budget) *Session { return newSession(yamux.Server, conn, budget) }

func newSession(start func(net.Conn, *yamux.Config, func() (yamux.MemoryManager, error)) (*yamux.Session, error), conn net.Conn, budget *Budget) *Session {
	config := yamux.DefaultConfig()
	// yamux's keep-alive ends a session whose pong is late, even while the data ahead of it comes in. These pings only measure.
	config.EnableKeepAlive, config.MeasureRTTInterval, config.ConnectionWriteTimeout = false, pingPeriod, pingPeriod
	config.MaxIncomingStreams, config.MaxStreamWindowSize = MaxStreams, maxWindow
	config.LogOutput = io.Discard
	ctx, cancel := context.WithCancelCause(context.Background())
	silence := time.AfterFunc(maxSilence, func() { cancel(errSilent) })
	mux, _ := start(watchedConn{conn, silence}, config, budget.newShare) // only a wrong config is an error
	s := &Session{mux, ctx, newPacer(), make(chan struct{})}
	go func() {
		select {
		case <-mux.CloseChan():
		case <-ctx.Done():
		}
		cancel(nil)
		s.pacer.end()
		_ = mux.Close()
		silence.Stop()
	}()
	go s.echo()
	if probes, err := mux.OpenStream(ctx); err == nil { // or else the session has ended
		go s.pacer.run(probes)
	}
	return s
}

var errSilent = errors.New("the other end has fallen silent")

// watchedConn takes all that it reads as a sign of life.
type watchedConn struct {
	net.Conn
	silence *time.Timer
}

func (c watchedConn) Read(p []byte) (int, error) {
	c.silence.Reset(maxSilence)
	return c.Conn.Read(p)
}

// SetWriteDeadline does nothing, as a write to a slow path's full socket waits for long.
func (watchedConn) SetWriteDeadline(time.Time) error { return nil }

// echo sends the other end's probes back.
func (s *Session) echo() {
	probes, err := s.mux.AcceptStream()
	close(s.echoing)
	if err == nil {
		_, _ = io.CopyBuffer(probes, probes, []byte{0}) // it ends with the session
	}
}

// Context ends with the session.
func (s *Session) Context() context.Context { return s.ctx }

// Close ends the session and aborts its streams.
func (s *Session) Close() error { return s.mux.Close() }

// Open returns a stream once the other end has accepted the request. ctx bounds the opening
// only. The other end's refusal is a [*Refusal].
func Open[Request any](ctx context.Context, s *Session, request Request) (*Stream, error) {
	opened, err := s.mux.OpenStream(ctx)
	if err != nil {
		return nil, fmt.Errorf("open a stream: %w", err)
	}
	stream := &Stream{opened, s.pacer}
	keep := context.AfterFunc(ctx, stream.Abort)
	if err = Send(stream, request); err == nil {
		_, err = ReceiveAnswer[struct{}](stream)
	}
	if !keep() {
		return nil, context.Cause(ctx)
	}
	if err != nil {
		stream.Abort()
		return nil, err
	}
	return stream, nil
}

// Serve calls handle, in a goroutine of its own, for each stream that the other end opens. The
// stream is closed when handle returns, and its context ends with the session. Serve returns
// the reason for the session's end, once every handle has returned.
func Serve[Request any](s *Session, handle func(context.Context, Request, Call)) error {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	unread := semaphore.NewWeighted(maxUnread)
	<-s.echoing
	for {
		// The session's end fails every read, and so frees the room.
		_ = unread.Acquire(context.Background(), 1)
		accepted, err := s.mux.AcceptStream()
		if err != nil {
			if errors.Is(context.Cause(s.ctx), errSilent) {
				return errSilent
			}
			return err
		}
		handlers.Go(func() {
			stream := &Stream{accepted, s.pacer}
			defer stream.Close()
			timeout := time.AfterFunc(requestTimeout, stream.Abort)
			request, err := Receive[Request](stream)
			unread.Release(1)
			if timeout.Stop() && err == nil {
				handle(s.ctx, request, Call{stream})
			}
		})
	}
}

// Call is a stream whose opener waits for an answer.
type Call struct{ stream *Stream }

// Accept lets the data flow. If the opener has left, the stream's first use fails.
func (c Call) Accept() *Stream {
	_ = SendAnswer(c.stream, struct{}{}, nil)
	return c.stream
}

// Refuse gives the opener the error's text.
func (c Call) Refuse(err error) { _ = SendAnswer(c.stream, struct{}{}, err) }
