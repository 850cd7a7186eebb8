package tunnel

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	pool "github.com/libp2p/go-buffer-pool"
)

// Most connections are idle, so a copy waits in a small buffer, and has a large one only while data keeps coming.
// Both leave room for yamux's header, as its own buffers come in powers of two.
const smallBuffer, largeBuffer = 2<<10 - 12, 64<<10 - 12

// A reset drops what a stream's reader has yet to read, such as a server's last error message. So it follows data no sooner than this.
const resetDelay = 500 * time.Millisecond

// Splice copies both ways until both have ended, and then closes a and b. The end of one's data
// half closes the other. A failure, or the end of ctx, aborts both.
func Splice(ctx context.Context, a, b io.ReadWriteCloser) {
	abortBoth := sync.OnceFunc(func() {
		Abort(a)
		Abort(b)
	})
	keep := context.AfterFunc(ctx, abortBoth)
	var back sync.WaitGroup
	back.Go(func() { forward(a, b, abortBoth) })
	forward(b, a, abortBoth)
	back.Wait()
	keep()
	_, _ = a.Close(), b.Close()
}

// forward ends quietly if it cannot write: what the closed end has sent may still be on its way.
func forward(to, from io.ReadWriteCloser, abortBoth func()) {
	var written time.Time
	for size := smallBuffer; ; {
		data, err := read(from, size)
		if len(data) > 0 {
			if _, err := to.Write(data); err != nil {
				pool.Put(data)
				return
			}
			written = time.Now()
		}
		// A buffer that is not filled has taken all there was, so the next read may wait for long.
		if len(data) == size {
			size = largeBuffer
		} else {
			size = smallBuffer
		}
		pool.Put(data)
		switch {
		case errors.Is(err, io.EOF):
			closeWrite(to)
			return
		case err != nil:
			time.Sleep(time.Until(written.Add(resetDelay)))
			abortBoth()
			return
		}
	}
}

// read returns up to size bytes from the pool. The write that follows may wait too, so a little data leaves a large buffer first.
func read(from io.Reader, size int) ([]byte, error) {
	buffer := pool.Get(size)
	n, err := from.Read(buffer)
	if size == smallBuffer || n > size/2 {
		return buffer[:n], err
	}
	defer pool.Put(buffer)
	return append(pool.Get(n)[:0], buffer[:n]...), err
}

func closeWrite(conn io.Closer) {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	} else {
		_ = conn.Close()
	}
}

// Abort closes a connection so that its peer sees a reset, and not an end. A connection
// that wraps another can take part with a method Abort.
func Abort(conn io.Closer) {
	switch conn := conn.(type) {
	case interface{ Abort() }:
		conn.Abort()
	case *net.TCPConn:
		_ = conn.SetLinger(0)
	}
	_ = conn.Close()
}
