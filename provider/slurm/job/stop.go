//go:build linux

package job

import (
	"os"
	"slices"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

const (
	// cleanUpTime is set aside, before Slurm kills the job, for the final Report and the scratch folder.
	cleanUpTime = 5 * time.Second
	// defaultKillWait is Slurm's time between SIGTERM and SIGKILL, unless the site has set another.
	defaultKillWait = 30 * time.Second
	// Stopping takes at most one in stopShare of the time limit.
	stopShare = 4

	// signalSpread is how much sooner than the pod process a container may get Slurm's SIGTERM.
	signalSpread = time.Second
)

// jobTimes are the facts, besides the Manifest, that say when a pod must stop.
type jobTimes struct {
	// startedAt is moved on by each suspension of the job, which Slurm does not count.
	startedAt time.Time
	// Each of these is zero unless it has happened.
	suspendedAt, signalledAt time.Time
	clock                    agentClock
}

// agentClock is one moment, by the agent's clock and by this host's. Until the
// agent has been heard it is zero, and the two clocks are taken to agree.
type agentClock struct {
	agent, own time.Time
}

// local puts a time of the Manifest's on this host's clock.
func (c agentClock) local(at time.Time) time.Time {
	if c.agent.IsZero() {
		return at
	}
	return c.own.Add(at.Sub(c.agent))
}

// note takes in a signal. Slurm announces a suspension with SIGTSTP, and ends it with SIGCONT.
func (t *jobTimes) note(received os.Signal, now time.Time) {
	switch received {
	case syscall.SIGTSTP:
		t.suspendedAt = now
	case syscall.SIGCONT:
		if !t.suspendedAt.IsZero() {
			t.startedAt = t.startedAt.Add(now.Sub(t.suspendedAt))
			t.suspendedAt = time.Time{}
		}
	default:
		if t.signalledAt.IsZero() {
			t.signalledAt = now
		}
	}
}

// stop is a reason to end the pod: gracefully from at on, and by force after by.
type stop struct {
	cause  spool.Cause
	at, by time.Time
}

// stops lists those that are due or will be. Of several that are due, the first is the one to report.
func stops(manifest *spool.Manifest, times jobTimes) []stop {
	grace := supervisor.GracePeriod(manifest.Pod)
	var all []stop
	if !manifest.StopBy.IsZero() {
		all = append(all, stop{cause: spool.CauseStop, by: times.clock.local(manifest.StopBy)})
	}
	if at := times.signalledAt; !at.IsZero() {
		killWait := ptr.Deref(manifest.KillWait, defaultKillWait)
		all = append(all, stop{spool.CauseSignal, at, at.Add(min(grace, lessCleanUp(killWait)))})
	}
	if !manifest.Deadline.IsZero() {
		at := times.clock.local(manifest.Deadline)
		all = append(all, stop{spool.CauseDeadline, at, at.Add(grace)})
	}
	if limit := manifest.TimeLimit; limit > 0 && times.suspendedAt.IsZero() {
		by := times.startedAt.Add(lessCleanUp(limit))
		at := times.startedAt.Add(limit - min(cleanUpTime+grace, limit/stopShare))
		all = append(all, stop{spool.CauseTimeLimit, at, by})
	}
	return all
}

// lessCleanUp is how much of the time until Slurm's SIGKILL the containers may have.
func lessCleanUp(left time.Duration) time.Duration { return left - min(cleanUpTime, left/stopShare) }

// dueStop joins the stops that are due, and has no cause if none is. next is when another will be, or zero.
func dueStop(all []stop, now time.Time) (due stop, next time.Time) {
	for _, s := range all {
		switch {
		case s.at.After(now):
			if next.IsZero() || s.at.Before(next) {
				next = s.at
			}
		case due.cause == "":
			due = s
		case s.by.Before(due.by):
			due.by = s.by
		}
	}
	return due, next
}

// interrupts is false for a pod whose main containers had ended before, so that only its sidecars were left.
func (s stop) interrupts(status provider.Status) bool {
	return len(status.Containers) == 0 || slices.ContainsFunc(status.Containers, func(c v1.ContainerStatus) bool {
		return c.State.Terminated == nil || c.State.Terminated.FinishedAt.After(s.at.Add(-signalSpread))
	})
}
