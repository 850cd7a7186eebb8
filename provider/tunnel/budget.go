package tunnel

import (
	"errors"
	"math"
	"sync"

	"github.com/libp2p/go-yamux/v5"
	"golang.org/x/sync/semaphore"
)

// A stream may have 256 KiB unread. If that holds it back, as over a long distance, its window grows up to maxWindow.
const maxWindow = 4 << 20

// Budget bounds by how much the windows of all the streams of some sessions may grow.
type Budget struct{ bytes *semaphore.Weighted }

// NewBudget returns one of so many bytes.
func NewBudget(bytes int64) *Budget { return &Budget{semaphore.NewWeighted(bytes)} }

func (b *Budget) newShare() (yamux.MemoryManager, error) { return &share{budget: b}, nil }

// share is what one stream has taken from a Budget.
type share struct {
	budget *Budget
	mu     sync.Mutex
	taken  int64
	done   bool
}

var errBudgetSpent = errors.New("the budget for windows is spent")

// ReserveMemory always grants a stream's first window, which has the top priority: yamux would end the whole session otherwise.
func (s *share) ReserveMemory(size int, priority uint8) error {
	if priority == math.MaxUint8 {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.done || !s.budget.bytes.TryAcquire(int64(size)) {
		return errBudgetSpent
	}
	s.taken += int64(size)
	return nil
}

// ReleaseMemory has nothing to do, as a window never shrinks.
func (s *share) ReleaseMemory(int) {}

// Done may be called twice.
func (s *share) Done() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.budget.bytes.Release(s.taken)
	s.taken, s.done = 0, true
}
