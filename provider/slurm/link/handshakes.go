package link

import (
	"net"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
)

const maxHandshakes = 256

// handshakes bounds the connections that have not authenticated yet. To refuse new ones would let
// a stranger lock the jobs out. So the source that has the most loses its oldest.
type handshakes struct {
	mu sync.Mutex
	// waiting is in order of arrival.
	waiting []*handshake
}

type handshake struct {
	conn   net.Conn
	source source
}

// source is a host until the greeting has shown a job's ticket. From then on, a stranger on the
// same host does not count against the job.
type source struct {
	host string
	job  types.UID
}

func (h *handshakes) add(conn net.Conn) *handshake {
	host, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
	added := &handshake{conn: conn, source: source{host: host}}
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.waiting) == maxHandshakes {
		h.dropOne()
	}
	h.waiting = append(h.waiting, added)
	return added
}

func (h *handshakes) dropOne() {
	counts := map[source]int{}
	most := 0
	for _, waiting := range h.waiting {
		counts[waiting.source]++
		most = max(most, counts[waiting.source])
	}
	i := slices.IndexFunc(h.waiting, func(waiting *handshake) bool { return counts[waiting.source] == most })
	_ = h.waiting[i].conn.Close()
	h.waiting = slices.Delete(h.waiting, i, i+1)
}

func (h *handshakes) attribute(waiting *handshake, job types.UID) {
	h.mu.Lock()
	defer h.mu.Unlock()
	waiting.source = source{job: job}
}

func (h *handshakes) remove(done *handshake) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.waiting = slices.DeleteFunc(h.waiting, func(waiting *handshake) bool { return waiting == done })
}
