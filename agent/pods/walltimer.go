package pods

import (
	"sync"
	"time"
)

// clockCheckPeriod is the longest that a step of the clock goes unnoticed.
const clockCheckPeriod = 10 * time.Second

// wallTimer fires at a time of day. A time.Timer counts elapsed time, whatever the clock does.
type wallTimer struct {
	mu sync.Mutex
	// timer is nil once stopped.
	timer *time.Timer
}

func newWallTimer(now func() time.Time, at time.Time, fire func()) *wallTimer {
	t := &wallTimer{}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer = time.AfterFunc(min(at.Sub(now()), clockCheckPeriod), func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		switch left := at.Sub(now()); {
		case t.timer == nil:
		case left > 0:
			t.timer.Reset(min(left, clockCheckPeriod))
		default:
			fire()
		}
	})
	return t
}

func (t *wallTimer) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer.Stop()
	t.timer = nil
}
