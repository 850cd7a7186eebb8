package supervisor

import (
	"fmt"
	"time"
)

// action is one step of a decision. It is applied with the pod locked, and never waits.
type action interface {
	apply(p *pod)
}

// runJob starts slow work in the background.
type runJob struct {
	job
	// after names the container whose start in flight this start has to follow, if any.
	after string
}

func (a runJob) apply(p *pod) { p.startJob(a) }

// cancelJob asks work in flight to give up.
type cancelJob struct{ job }

func (a cancelJob) apply(p *pod) {
	state := p.jobs[a.job]
	state.cancelled = true
	state.cancel()
	p.jobs[a.job] = state
}

// forgetJob drops the failures of work that is no longer wanted.
type forgetJob struct{ job }

func (a forgetJob) apply(p *pod) { delete(p.jobs, a.job) }

// beginEnd starts the pod's end, or brings its deadline forward.
type beginEnd struct{ by time.Time }

func (a beginEnd) apply(p *pod) {
	if !p.Finished && (!p.ending() || a.by.Before(p.EndBy)) {
		p.EndBy, p.unsaved = a.by, true
	}
}

// beginStop decides that a live container is to stop.
type beginStop struct {
	container string
	stopping  stopping
	message   string
}

func (a beginStop) apply(p *pod) {
	p.current(a.container).Stopping, p.unsaved = &a.stopping, true
	p.inform(a.container, "Killing", a.message)
}

type passStartup struct{ container string }

func (a passStartup) apply(p *pod) { p.current(a.container).StartupPassed, p.unsaved = true, true }

// passReadiness makes a container that has no readiness probe ready.
type passReadiness struct{ container string }

func (a passReadiness) apply(p *pod) { p.current(a.container).Ready, p.unsaved = true, true }

type announceBackOff struct{ container string }

func (a announceBackOff) apply(p *pod) {
	p.current(a.container).BackOffAnnounced = true
	p.warn(a.container, "BackOff",
		fmt.Sprintf("Back-off restarting failed container %s in pod %s", a.container, describe(p.Pod)))
}

type announcePullBackOff struct{ job }

func (a announcePullBackOff) apply(p *pod) {
	state := p.jobs[a.job]
	notice := fmt.Sprintf("Back-off pulling image %q", state.image)
	state.reason, state.message = "ImagePullBackOff", fmt.Sprintf("%s: %s: %s", notice, state.reason, state.message)
	p.jobs[a.job] = state
	p.inform(a.container, "BackOff", notice)
	p.warn(a.container, "Failed", "Error: "+state.reason)
}

// finish records that nothing of the pod runs, or ever will.
type finish struct{}

func (finish) apply(p *pod) { p.Finished, p.unsaved, p.inputs = true, true, nil }
