package supervisor

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// shortestGrace is the least that the kubelet leaves between its two signals,
// even when a preStop hook has used up the grace period.
const shortestGrace = 2 * time.Second

// planEnd stops the pod's containers, and then its sandbox.
func (p *planner) planEnd() {
	switch {
	case !p.stopAll(p.EndBy, false) || p.busyBesides(jobStopSandbox):
	case p.Sandbox.Stopped:
		p.do(finish{})
	default:
		p.want(jobStopSandbox, "")
	}
}

// planNewSandbox stops the pod's containers, and then gives up its addresses.
func (p *planner) planNewSandbox() {
	if p.stopAll(p.now.Add(gracePeriod(p.Pod)), true) && !p.busyBesides(jobResetSandbox) {
		p.want(jobResetSandbox, "")
	}
}

func (p *planner) busyBesides(kind jobKind) bool {
	for j, state := range p.jobs {
		if state.running && j.kind != kind {
			return true
		}
	}
	return false
}

// stopAll stops the pod's containers, sidecars last and in reverse, and reports
// whether all are gone. With comeBack, those that may restart are owed a run.
func (p *planner) stopAll(by time.Time, comeBack bool) bool {
	p.cancel(jobMount, "")
	p.cancel(jobStartSandbox, "")
	othersAlive := slices.ContainsFunc(p.members, func(m Member) bool {
		return m.role != roleSidecar && (p.current(m.Name).alive() || p.running(jobStart, m.Name))
	})
	clean := true
	for _, m := range slices.Backward(p.members) {
		p.cancel(jobStart, m.Name)
		switch current := p.current(m.Name); {
		case current.ended():
			clean = p.cleanUp(m, current) && clean
		case current.alive():
			if current.Stopping == nil {
				restart := comeBack && m.restartPolicy(p.Pod) != v1.RestartPolicyNever
				p.do(beginStop{container: m.Name, stopping: stopping{By: by, Restart: restart}, message: "Stopping container " + m.Name})
			} else {
				p.stop(m, current, by, m.role != roleSidecar || !othersAlive)
			}
			clean, othersAlive = false, true
		}
	}
	return clean
}

// stop takes a live container through its preStop hook, its stop signal once it
// is its turn, and SIGKILL.
func (p *planner) stop(m Member, current *run, by time.Time, inTurn bool) {
	p.cancel(jobPostStart, m.Name)
	if current.started() {
		p.probe(m, current, probe.Readiness)
	}
	s := current.Stopping
	by = earlier(by, s.By)
	hookPending := m.preStop() != nil && !s.PreStopDone
	switch {
	case s.Killed:
	case !s.SignalledAt.IsZero():
		if p.due(by) && p.due(s.SignalledAt.Add(shortestGrace)) {
			p.want(jobKill, m.Name)
		}
	case p.due(by) || inTurn && !hookPending:
		p.cancel(jobPreStop, m.Name)
		p.want(jobSignal, m.Name)
	case hookPending:
		p.want(jobPreStop, m.Name)
	}
}

// cleanUp frees an ended run, and reports whether that is done.
func (p *planner) cleanUp(m Member, ended *run) bool {
	if ended.Removed {
		return true
	}
	// A late result of any of these must not land on the next run.
	busy := false
	for _, kind := range []jobKind{jobStart, jobPostStart, jobResize, jobPreStop, jobSignal, jobKill} {
		if kind != jobStart {
			p.cancel(kind, m.Name)
		}
		busy = busy || p.running(kind, m.Name)
	}
	if !busy {
		p.want(jobRemove, m.Name)
	}
	return false
}
