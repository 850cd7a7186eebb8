package server

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	// maxHandshakes is the most connections to the link port whose node is not known yet.
	maxHandshakes = 512
	// handshakeTimeout is how long one may stay so.
	handshakeTimeout = 10 * time.Second
)

// handshakes bounds those connections. If newcomers were turned away, idle sockets could lock
// every node out. So a newcomer displaces the oldest handshake of the address that has the most.
type handshakes struct {
	mu sync.Mutex
	// pending starts with the oldest.
	pending []*handshake
}

type handshake struct {
	source netip.Addr
	cancel context.CancelFunc
}

// begin returns a context that ends when the handshake must. The caller calls done in any case.
func (h *handshakes) begin(ctx context.Context, source netip.Addr) (_ context.Context, done func()) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	own := &handshake{source, cancel}
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.pending) >= maxHandshakes {
		counts, most := map[netip.Addr]int{}, 0
		for _, other := range h.pending {
			counts[other.source]++
			most = max(most, counts[other.source])
		}
		h.end(h.pending[slices.IndexFunc(h.pending, func(other *handshake) bool { return counts[other.source] == most })])
	}
	h.pending = append(h.pending, own)
	return ctx, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.end(own)
	}
}

func (h *handshakes) end(ended *handshake) {
	ended.cancel()
	h.pending = slices.DeleteFunc(h.pending, func(other *handshake) bool { return other == ended })
}
