package process

import (
	"context"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// poller repeats a check of something that offers no watch, but only while there is a need.
type poller struct{ woken chan struct{} }

func newPoller() poller { return poller{make(chan struct{}, 1)} }

// wake says that there may be a need again.
func (p poller) wake() {
	select {
	case p.woken <- struct{}{}:
	default:
	}
}

// poll calls check until ctx ends. Once check has seen no need, the next call waits for wake.
func (p poller) poll(ctx context.Context, period time.Duration, check func() (needed bool)) {
	for {
		if !check() {
			select {
			case <-p.woken:
			case <-ctx.Done():
				return
			}
		}
		select {
		case <-time.After(period):
		case <-ctx.Done():
			return
		}
	}
}

// rests holds when each pod may next be measured. A pod with a million files or thousands
// of processes is measured less often, so that it costs little and delays no other's check.
type rests map[types.UID]time.Time

// unlessResting calls measure, and then leaves the pod alone for several times as long as that took.
func (r rests) unlessResting(pod types.UID, measure func()) {
	const factor, longest = 5, time.Minute
	began := time.Now()
	if began.Before(r[pod]) {
		return
	}
	measure()
	r[pod] = time.Now().Add(min(factor*time.Since(began), longest))
}

func (r rests) forgetEnded() {
	now := time.Now()
	maps.DeleteFunc(r, func(_ types.UID, end time.Time) bool { return now.After(end) })
}
