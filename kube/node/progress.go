package node

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// stuckTimeout is far above the time limit of any request, and the longest pause between two.
const stuckTimeout = 90 * time.Second

// progress distinguishes a heartbeat loop that is stuck from one that merely cannot
// reach the API server. A nil time means that nothing is expected.
type progress struct {
	// stepBegan is set while the loop is inside a call.
	stepBegan atomic.Pointer[time.Time]
	// leaseTried is when the last request for the Lease returned, with or without an error.
	leaseTried atomic.Pointer[time.Time]
	// lastHeartbeat is when the API server last took a heartbeat.
	lastHeartbeat atomic.Pointer[time.Time]
}

func stamp(at *atomic.Pointer[time.Time]) { at.Store(new(time.Now())) }

func age(at *atomic.Pointer[time.Time]) time.Duration {
	if then := at.Load(); then != nil {
		return time.Since(*then)
	}
	return 0
}

// step records that the loop is inside a call, until the returned function is called.
func (p *progress) step() func() {
	stamp(&p.stepBegan)
	return func() { p.stepBegan.Store(nil) }
}

// CheckLive returns an error if the heartbeat is stuck, and none if the API server is only unreachable.
func (c *Controller) CheckLive() error {
	if waited := age(&c.progress.stepBegan); waited > stuckTimeout {
		return fmt.Errorf("an update of the Node has taken %s", waited.Round(time.Second))
	}
	if waited := age(&c.progress.leaseTried); waited > stuckTimeout {
		return fmt.Errorf("no renewal of the Lease was tried for %s", waited.Round(time.Second))
	}
	return nil
}

// CheckReach returns nil if heartbeats reach the API server.
func (c *Controller) CheckReach() error {
	if c.disconnected.Load() || age(&c.progress.lastHeartbeat) > leaseDuration {
		return errors.New("heartbeats do not reach the API server")
	}
	return nil
}
