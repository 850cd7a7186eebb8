package supervisor

import (
	"time"

	"golang.org/x/sys/unix"
)

// A pod's deadlines and delays are on a steady clock: the checkpoint's Epoch plus the
// host's uptime. Unlike the wall clock it never steps, and unlike Go's monotonic
// readings it can be stored for the next agent. Only the status shows wall times.

func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // every system has this clock
	return time.Duration(now.Nano())
}

// now reads the pod's steady clock.
func (c *podCheckpoint) now() time.Time { return c.Epoch.Add(uptime()) }

// setClock starts the steady clock at the wall time, for a checkpoint that has none from
// this boot. The wall clock may be behind the checkpoint, and no run may lie in the future.
func (c *podCheckpoint) setClock() {
	now := time.Now().Round(0)
	c.Epoch = now.Add(-uptime())
	for _, h := range c.Containers {
		for _, run := range []*containerRun{h.Next, h.Current} {
			if run == nil {
				continue
			}
			if run.Since.IsZero() {
				run.Since = run.StartedAt
			}
			run.Since = earlier(run.Since, now)
			run.SteadyAt = earlier(run.SteadyAt, now)
			run.EndedAt = earlier(run.EndedAt, now)
		}
	}
}

// steadyDeadline puts a time from this process's time.Now on the steady clock. The rounding
// keeps the same deadline from passing for a new one at each call.
func (c *podCheckpoint) steadyDeadline(at time.Time) time.Time {
	return c.now().Add(time.Until(at)).Round(time.Millisecond)
}

// steadyPast puts a wall time that the runtime recorded on the steady clock. The wall clock
// may have stepped since, so the result is kept between notBefore and now.
func (c *podCheckpoint) steadyPast(wall, notBefore time.Time) time.Time {
	now := c.now()
	at := now.Add(-time.Since(wall))
	if at.Before(notBefore) {
		at = notBefore
	}
	return earlier(at, now)
}

// age is how long ago the run was launched.
func (c *podCheckpoint) age(of *containerRun) time.Duration { return c.now().Sub(of.Since) }

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}
