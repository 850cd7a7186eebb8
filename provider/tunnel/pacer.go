package tunnel

import (
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-yamux/v5"
)

const (
	// The bounds of a session's window. The least takes half a second at 1 Mbit/s.
	minSessionWindow, maxSessionWindow = 64 << 10, 16 << 20
	// maxQueueDelay is how much longer than on an idle path a round trip may take.
	maxQueueDelay = 500 * time.Millisecond
	// A queue of minQueueDelay keeps a near path busy. A larger window would only flood it if it turned slow.
	minQueueDelay = 5 * time.Millisecond
	// windowLife is how long a window holds without a probe to bear it out.
	windowLife = 2 * time.Second
	// probesPerWindow keeps data flowing while some of it is confirmed.
	probesPerWindow = 8
	// shortWrite is enough for a keystroke, a query or a part of a TLS handshake.
	shortWrite = 4 << 10
	// A crowd is so many writes in line that each waits for long.
	crowd = 32
	// probeTimeout is for a peer that sends, and answers no probe.
	probeTimeout = 5 * time.Minute
)

// pacer bounds the data that a session has on its way. All streams share one queue, in yamux, in sockets and in the API
// server, which holds megabytes. On a slow path, a download would fill it for longer than a handshake or a ping may take.
//
// A probe is a byte that the other end sends back. It queues behind the data, so it shows that this has arrived, and how late.
type pacer struct {
	// line has the long writes take turns.
	line   chan struct{}
	inLine atomic.Int32

	mu sync.Mutex
	// room is signalled when a probe has come back, and due when one is to be sent.
	room, due sync.Cond
	// unconfirmed bytes may be on their way, and no probe follows the unprobed among them yet.
	window, unconfirmed, unprobed int
	confirmed, resized            time.Time
	// held says that a write has waited since the window was resized.
	held, ended bool
}

type probe struct {
	sent time.Time
	// Of all the unconfirmed bytes that are ahead of it, the fresh came after the last probe.
	ahead, fresh int
}

func newPacer() *pacer {
	p := &pacer{window: minSessionWindow, line: make(chan struct{}, 1)}
	p.room.L, p.due.L = &p.mu, &p.mu
	return p
}

// take waits until some of n bytes may be sent, and returns how many. A short write has room of its own, and so passes the line.
func (p *pacer) take(n int, short bool) int {
	windows := 2
	if !short {
		windows = 1
		p.inLine.Add(1)
		defer p.inLine.Add(-1)
		p.line <- struct{}{}
		defer func() { <-p.line }()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.unconfirmed == p.unprobed && time.Since(p.confirmed) > windowLife {
		p.resize(minSessionWindow)
	}
	for p.unconfirmed >= windows*p.window && !p.ended {
		p.held = true
		p.room.Wait()
	}
	n = min(n, p.window/probesPerWindow)
	p.unconfirmed += n
	if p.unprobed += n; p.isDue() {
		p.due.Signal()
	}
	return n
}

// run ends with the session, and ends that if the stream of probes fails.
func (p *pacer) run(stream *yamux.Stream) {
	probes := make(chan probe, 4*probesPerWindow)
	go func() {
		defer close(probes)
		// The first finds the path idle.
		for next, more := (probe{sent: time.Now()}), true; more; next, more = p.awaitDue() {
			probes <- next
			_, _ = stream.Write([]byte{0}) // if it fails, so does the read
		}
	}()
	fastest, token := probeTimeout, []byte{0}
	for probe := range probes {
		_ = stream.SetReadDeadline(time.Now().Add(probeTimeout)) // it never fails
		if _, err := io.ReadFull(stream, token); err != nil {
			_ = stream.Session().Close()
			continue
		}
		took := time.Since(probe.sent)
		fastest = min(fastest, took)
		p.confirm(probe, took, fastest)
	}
}

func (p *pacer) isDue() bool { return p.unprobed >= p.window/probesPerWindow }

func (p *pacer) awaitDue() (next probe, more bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for !p.isDue() && !p.ended {
		p.due.Wait()
	}
	next, p.unprobed = probe{time.Now(), p.unconfirmed, p.unprobed}, 0
	return next, !p.ended
}

func (p *pacer) confirm(back probe, took, fastest time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unconfirmed, p.confirmed = p.unconfirmed-back.fresh, time.Now()
	switch delay := took - fastest; {
	case delay > maxQueueDelay:
		rate := float64(back.ahead) / took.Seconds()
		p.resize(min(p.window, int(rate*(fastest+maxQueueDelay/2).Seconds())))
	case delay < min(fastest+minQueueDelay, maxQueueDelay/4) && p.held && !back.sent.Before(p.resized):
		p.resize(p.window * 2)
	}
	p.room.Broadcast()
}

func (p *pacer) resize(window int) {
	p.window, p.resized, p.held = min(max(window, minSessionWindow), maxSessionWindow), time.Now(), false
	p.due.Signal()
}

// end lets every write go on to its failure.
func (p *pacer) end() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ended = true
	p.room.Broadcast()
	p.due.Signal()
}
