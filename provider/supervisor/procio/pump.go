package procio

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	bufferSize = 32 << 10
	// drainLimit is the most that a pipe can hold. Anything beyond it comes from
	// a writer that outlived the process, and might never end.
	drainLimit = 1 << 20
)

// BufferPool shares read buffers among pumps, so that a silent process needs none. Its zero value
// is ready to use.
type BufferPool struct {
	pool sync.Pool
}

func (p *BufferPool) get() *[bufferSize]byte {
	if buffer, ok := p.pool.Get().(*[bufferSize]byte); ok {
		return buffer
	}
	return new([bufferSize]byte)
}

// Pump passes on what a process writes to a pipe or terminal. Unlike io.Copy, it holds no buffer
// while it waits, and it can stop without losing what the kernel still holds.
type Pump struct {
	source  *os.File
	buffers *BufferPool
	sink    func([]byte)
	done    chan struct{}
}

// StartPump takes over source, which must be pollable. sink must not keep its argument.
func StartPump(source *os.File, buffers *BufferPool, sink func([]byte)) *Pump {
	p := &Pump{source: source, buffers: buffers, sink: sink, done: make(chan struct{})}
	go p.run()
	return p
}

// StopAt sets a time at which the pump drains and closes its source, if that has not ended by then.
func (p *Pump) StopAt(when time.Time) { _ = p.source.SetReadDeadline(when) }

// Wait returns once the pump has passed on all output and closed its source.
func (p *Pump) Wait() { <-p.done }

// DiscardPending drops what source holds now.
func DiscardPending(source *os.File, buffers *BufferPool) {
	(&Pump{source: source, buffers: buffers, sink: func([]byte) {}}).drain()
}

func (p *Pump) run() {
	defer close(p.done)
	defer Close(p.source)
	raw, err := p.source.SyscallConn()
	if err != nil {
		return
	}
	for open := true; open && err == nil; {
		err = raw.Read(func(fd uintptr) bool {
			n, err := p.readOnce(fd)
			if errors.Is(err, unix.EAGAIN) {
				return false
			}
			open = n > 0
			return true
		})
	}
	p.drain()
}

// drain passes on what the source holds now.
func (p *Pump) drain() {
	raw, err := p.source.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		for left, n := drainLimit, 1; left > 0 && n > 0; left -= n {
			n, _ = p.readOnce(fd)
		}
	})
}

// readOnce passes on one buffer of output, if there is any.
func (p *Pump) readOnce(fd uintptr) (int, error) {
	buffer := p.buffers.get()
	defer p.buffers.pool.Put(buffer)
	for {
		n, err := unix.Read(int(fd), buffer[:])
		if n > 0 {
			p.sink(buffer[:n])
		}
		if !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
