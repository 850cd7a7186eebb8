package supervisor

import (
	"time"

	"golang.org/x/sys/unix"
)

// A pod's deadlines and delays are on a steady clock: the record's Epoch plus the
// host's uptime. Unlike the wall clock it never steps, and unlike Go's monotonic
// readings it can be stored for the next agent. Only the status shows wall times.

func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // every system has this clock
	return time.Duration(now.Nano())
}

// now reads the pod's steady clock.
func (r *record) now() time.Time { return r.Epoch.Add(uptime()) }

// setClock starts the steady clock at the wall time, for a record that has none from
// this boot. The wall clock may be behind the record, and no run may lie in the future.
func (r *record) setClock() {
	now := time.Now().Round(0)
	r.Epoch = now.Add(-uptime())
	for _, h := range r.Containers {
		for _, run := range []*run{h.Next, h.Current} {
			if run == nil {
				continue
			}
			if run.Since.IsZero() {
				run.Since = run.StartedAt
			}
			run.Since, run.SteadyAt, run.EndedAt = earlier(run.Since, now), earlier(run.SteadyAt, now), earlier(run.EndedAt, now)
		}
	}
}

// steadyDeadline puts a time from this process's time.Now on the steady clock. The rounding
// keeps the same deadline from passing for a new one at each call.
func (r *record) steadyDeadline(at time.Time) time.Time {
	return r.now().Add(time.Until(at)).Round(time.Millisecond)
}

// steadyPast puts a wall time that the keeper recorded on the steady clock. The wall clock
// may have stepped since, so the result is kept between notBefore and now.
func (r *record) steadyPast(wall, notBefore time.Time) time.Time {
	now := r.now()
	at := now.Add(-time.Since(wall))
	if at.Before(notBefore) {
		at = notBefore
	}
	return earlier(at, now)
}

// age is how long ago the run was launched.
func (r *record) age(of *run) time.Duration { return r.now().Sub(of.Since) }

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}
