package tunnel

import (
	"errors"
	"io"

	"github.com/libp2p/go-yamux/v5"
)

var errSessionLost = errors.New("the tunnel has been lost")

// Stream is a connection within a session. It can be half closed.
type Stream struct {
	*yamux.Stream
	pacer *pacer
}

// Read gives io.EOF only if the other end has sent all. yamux also passes on, or wraps, that of the session's connection.
func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.Stream.Read(p)
	switch {
	case n > 0:
		return n, nil
	case errors.Is(err, io.EOF) && errors.Is(err, yamux.ErrStreamReset):
		return 0, errSessionLost
	}
	return 0, err
}

// awaitData returns once a Read would not wait. That Read finds any error again.
func (s *Stream) awaitData() { _, _ = s.Stream.Read(nil) }

func (s *Stream) isCrowded() bool { return s.pacer.inLine.Load() >= crowd }

func (s *Stream) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		n, err = s.Stream.Write(p[written:][:s.pacer.take(len(p)-written, len(p) <= shortWrite)])
		written += n
	}
	return written, err
}

// Close is like a socket's: the other end reads all that was written, and its writes fail.
func (s *Stream) Close() error {
	_ = s.CloseWrite() // it fails only if the stream has ended
	return s.Reset()
}

// Abort makes the other end's reads fail too, so that it cannot take a part for the whole.
func (s *Stream) Abort() { _ = s.Reset() }
