package keeper

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	chunkSize = 32 << 10
	// drainLimit is the most that a pipe can hold. Anything beyond it comes from
	// a writer that outlived the process, and might never end.
	drainLimit = 1 << 20
)

// chunkPool lends read buffers, so that a silent process costs none.
type chunkPool struct {
	pool sync.Pool
}

func (p *chunkPool) get() *[chunkSize]byte {
	if chunk, ok := p.pool.Get().(*[chunkSize]byte); ok {
		return chunk
	}
	return new([chunkSize]byte)
}

// pump passes on what a process writes to a pipe or terminal.
type pump struct {
	source *os.File
	chunks *chunkPool
	sink   func([]byte)
	done   chan struct{}
}

// startPump takes over source, which must be pollable. sink must not keep its argument.
func startPump(source *os.File, chunks *chunkPool, sink func([]byte)) *pump {
	p := &pump{source: source, chunks: chunks, sink: sink, done: make(chan struct{})}
	go p.run()
	return p
}

// stopAt has the pump drain its source at the given time, if that has not ended
// by then, and close it and done.
func (p *pump) stopAt(when time.Time) { _ = p.source.SetReadDeadline(when) }

func (p *pump) run() {
	defer close(p.done)
	defer closeFiles(p.source)
	raw, err := p.source.SyscallConn()
	if err != nil {
		return
	}
	for open := true; open && err == nil; {
		err = raw.Read(func(fd uintptr) bool {
			n, err := p.pass(fd)
			if errors.Is(err, unix.EAGAIN) {
				return false
			}
			open = n > 0
			return true
		})
	}
	p.drain()
}

// drain moves what the source holds now.
func (p *pump) drain() {
	raw, err := p.source.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		for left, n := drainLimit, 1; left > 0 && n > 0; left -= n {
			n, _ = p.pass(fd)
		}
	})
}

// pass moves one chunk, if there is one.
func (p *pump) pass(fd uintptr) (int, error) {
	chunk := p.chunks.get()
	defer p.chunks.pool.Put(chunk)
	for {
		n, err := unix.Read(int(fd), chunk[:])
		if n > 0 {
			p.sink(chunk[:n])
		}
		if !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
