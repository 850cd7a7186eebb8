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
// The large one leaves room for yamux's header, as its own buffers come in powers of two.
const smallBuffer, largeBuffer = 2 << 10, 64<<10 - 12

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
	buffer := pool.Get(smallBuffer)
	defer func() { pool.Put(buffer) }()
	var written time.Time
	for {
		n, err := from.Read(buffer)
		if n > 0 {
			if _, err := to.Write(buffer[:n]); err != nil {
				return
			}
			written = time.Now()
		}
		switch {
		case errors.Is(err, io.EOF):
			closeWrite(to)
			return
		case err != nil:
			time.Sleep(time.Until(written.Add(resetDelay)))
			abortBoth()
			return
		}
		size := smallBuffer
		if n >= smallBuffer {
			size = largeBuffer
		}
		if size != len(buffer) {
			pool.Put(buffer)
			buffer = pool.Get(size)
		}
	}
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
