package tunnel

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	pool "github.com/libp2p/go-buffer-pool"
)

// Most connections are idle, so a copy waits in a small buffer, and has a large one only while data keeps coming.
// Both leave room for yamux's header, as its own buffers come in powers of two.
const smallBuffer, largeBuffer = 2<<10 - 12, 64<<10 - 12

// While many streams wait for their turn, more than this is left in the socket.
const crowdedBuffer = 8<<10 - 12

// A reset drops what a stream's reader has yet to read, such as a server's last error message. So it follows data no sooner than this.
const resetDelay = 500 * time.Millisecond

// A peer that has gone for good looks like one that has half closed. If the other then neither sends nor closes, as
// a hung server does, the connection would count against the limits for ever. So it ends after this much silence.
const halfClosedTimeout = 10 * time.Minute

// Splice copies both ways until both have ended, and then closes a and b. The end of one's data
// half closes the other. A failure, or the end of ctx, aborts both.
func Splice(ctx context.Context, a, b io.ReadWriteCloser) {
	abortBoth := sync.OnceFunc(func() {
		Abort(a)
		Abort(b)
	})
	keep := context.AfterFunc(ctx, abortBoth)
	endA, endB := newEnd(a), newEnd(b)
	var back sync.WaitGroup
	back.Go(func() { forward(endA, endB, abortBoth) })
	forward(endB, endA, abortBoth)
	back.Wait()
	keep()
	_, _ = a.Close(), b.Close()
}

// end is one of a Splice's connections.
type end struct {
	conn io.ReadWriteCloser
	// drained is closed once nothing more is read from it.
	drained chan struct{}

	// writing is full during a write, and guards the fields below.
	writing chan struct{}
	written time.Time
	failure error
}

func newEnd(conn io.ReadWriteCloser) *end {
	// If this process is killed, the kernel closes the socket. That too must be a reset, until all has been written.
	setLinger(conn, lingerReset)
	return &end{conn: conn, drained: make(chan struct{}), writing: make(chan struct{}, 1)}
}

func (e *end) write(data []byte) error {
	e.writing <- struct{}{}
	defer func() { <-e.writing }()
	_, e.failure = e.conn.Write(data)
	e.written = time.Now()
	return e.failure
}

// lastWrite returns the time and the error of that. One that still waits counts as made now.
func (e *end) lastWrite() (time.Time, error) {
	select {
	case e.writing <- struct{}{}:
		defer func() { <-e.writing }()
		return e.written, e.failure
	case <-time.After(resetDelay):
		return time.Now(), nil
	}
}

// wasReset is for a read that has found an end. A socket reports its failure only once, and that may have been to a write.
func (e *end) wasReset() bool {
	_, err := e.lastWrite()
	errno, found := errors.AsType[syscall.Errno](err)
	return found && errno != syscall.EPIPE // which follows a proper end
}

// forward ends quietly if it cannot write: what the closed end has sent may still be on its way.
func forward(to, from *end, abortBoth func()) {
	err := copyAll(to, from)
	close(from.drained)
	switch {
	case err == nil:
	case errors.Is(err, io.EOF) && !from.wasReset():
		closeWrite(to.conn)
		if !awaitAnswer(to, from) {
			_ = to.conn.Close() // it has been sent all
			abortBoth()
		}
	default:
		written, _ := to.lastWrite()
		time.Sleep(time.Until(written.Add(resetDelay)))
		abortBoth()
	}
}

// awaitAnswer reports whether the one that was told of the other's end has ended too, and not fallen silent.
func awaitAnswer(told, other *end) bool {
	for left := halfClosedTimeout; left > 0; {
		select {
		case <-told.drained:
			return true
		case <-time.After(left):
			written, _ := other.lastWrite()
			left = time.Until(written.Add(halfClosedTimeout))
		}
	}
	return false
}

// copyAll returns the error of a read, or nil if a write has failed.
func copyAll(to, from *end) error {
	for size := smallBuffer; ; {
		data, err := read(from.conn, size)
		failed := len(data) > 0 && to.write(data) != nil
		// A buffer that is not filled has taken all there was, so the next read may wait for long.
		switch stream, isStream := to.conn.(interface{ isCrowded() bool }); {
		case len(data) < size:
			size = smallBuffer
		case isStream && stream.isCrowded():
			size = crowdedBuffer
		default:
			size = largeBuffer
		}
		pool.Put(data)
		if failed {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// read returns up to size bytes from the pool. The write that follows may wait too, so a little data leaves a large buffer first.
func read(from io.Reader, size int) ([]byte, error) {
	// A stream's data comes in its sender's pieces, which would often fill the small buffer exactly.
	if stream, ok := from.(interface{ awaitData() }); ok {
		stream.awaitData()
		size = largeBuffer
	}
	buffer := pool.Get(size)
	n, err := from.Read(buffer)
	if size == smallBuffer || n > size/2 {
		return buffer[:n], err
	}
	defer pool.Put(buffer)
	return append(pool.Get(n)[:0], buffer[:n]...), err
}

// The ways in which a socket's close can end its connection.
const lingerReset, lingerSendAll = 0, -1

func setLinger(conn io.Closer, linger int) {
	if socket, ok := conn.(*net.TCPConn); ok {
		_ = socket.SetLinger(linger) // it fails only if the socket is closed
	}
}

func closeWrite(conn io.Closer) {
	setLinger(conn, lingerSendAll)
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	} else {
		_ = conn.Close()
	}
}

// Abort closes a connection so that its peer sees a reset, and not an end. A connection
// that wraps another can take part with a method Abort.
func Abort(conn io.Closer) {
	if wrapper, ok := conn.(interface{ Abort() }); ok {
		wrapper.Abort()
	}
	setLinger(conn, lingerReset)
	_ = conn.Close()
}
