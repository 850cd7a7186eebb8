package tunnel

import (
	"slices"
	"sync"
)

// Handshakes bounds a listener's connections that have not authenticated yet. To refuse new ones would
// let a stranger's idle sockets lock everyone out. So the source that has the most loses its oldest.
type Handshakes[Source comparable] struct {
	Max int

	mu sync.Mutex
	// pending is in order of arrival.
	pending []*Handshake[Source]
}

// Handshake is one of those connections.
type Handshake[Source comparable] struct {
	all    *Handshakes[Source]
	source Source
	drop   func()
}

// Begin counts a connection until its End. drop ends it if it is displaced, and must not block.
func (h *Handshakes[Source]) Begin(source Source, drop func()) *Handshake[Source] {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.pending) >= h.Max {
		counts, most := map[Source]int{}, 0
		for _, other := range h.pending {
			counts[other.source]++
			most = max(most, counts[other.source])
		}
		i := slices.IndexFunc(h.pending, func(other *Handshake[Source]) bool { return counts[other.source] == most })
		h.pending[i].drop()
		h.pending = slices.Delete(h.pending, i, i+1)
	}
	begun := &Handshake[Source]{h, source, drop}
	h.pending = append(h.pending, begun)
	return begun
}

// Attribute counts it for another source, once more is known of it.
func (h *Handshake[Source]) Attribute(source Source) {
	h.all.mu.Lock()
	defer h.all.mu.Unlock()
	h.source = source
}

// End may follow its displacement.
func (h *Handshake[Source]) End() {
	h.all.mu.Lock()
	defer h.all.mu.Unlock()
	h.all.pending = slices.DeleteFunc(h.all.pending, func(other *Handshake[Source]) bool { return other == h })
}
