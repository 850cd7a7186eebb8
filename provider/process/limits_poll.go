package process

import (
	"context"
	"time"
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
