package supervisor

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// minGracePeriod is the least that the kubelet leaves between its two signals,
// even when a preStop hook has used up the grace period.
const minGracePeriod = 2 * time.Second

// planTermination stops the pod's containers, and then its sandbox.
func (p *planner) planTermination() {
	switch {
	case !p.stopAll(p.checkpoint.TerminateBy, false) || p.busyBesides(opStopSandbox):
		// The sandbox must be empty first.
	case p.checkpoint.Sandbox.Stopped:
		p.do(finish{})
	default:
		p.want(opStopSandbox, "")
	}
}

// planNewSandbox stops the pod's containers, and then resets its sandbox.
func (p *planner) planNewSandbox() {
	if p.stopAll(p.now.Add(GracePeriod(p.checkpoint.Pod)), true) && !p.busyBesides(opResetSandbox) {
		p.want(opResetSandbox, "")
	}
}

func (p *planner) busyBesides(kind opKind) bool {
	for key, state := range p.operations {
		if state.running && key.kind != kind {
			return true
		}
	}
	return false
}

// stopAll stops the pod's containers, sidecars last and in reverse, and reports
// whether all are gone. With restartLater, those whose policy allows it will run again.
func (p *planner) stopAll(by time.Time, restartLater bool) bool {
	p.cancel(opMount, "")
	p.cancel(opStartSandbox, "")
	othersAlive := slices.ContainsFunc(p.containers, func(ctr PodContainer) bool {
		return ctr.role != roleSidecar && (p.checkpoint.current(ctr.Name).alive() || p.running(opStart, ctr.Name))
	})
	clean := true
	for _, ctr := range slices.Backward(p.containers) {
		p.cancel(opStart, ctr.Name)
		switch current := p.checkpoint.current(ctr.Name); {
		case current.ended():
			clean = p.cleanUp(ctr, current) && clean
		case current.alive():
			if current.Stopping == nil {
				restart := restartLater && ctr.restartPolicy(p.checkpoint.Pod) != v1.RestartPolicyNever
				p.do(beginStop{container: ctr.Name, progress: stopProgress{By: by, Restart: restart}, message: "Stopping container " + ctr.Name})
			} else {
				p.stop(ctr, current, by, ctr.role != roleSidecar || !othersAlive)
			}
			clean = false
			othersAlive = true
		}
	}
	return clean
}

// stop takes a live container through its preStop hook, its stop signal once it
// is its turn, and SIGKILL.
func (p *planner) stop(ctr PodContainer, current *containerRun, by time.Time, inTurn bool) {
	p.cancel(opPostStart, ctr.Name)
	if current.started() {
		p.probe(ctr, current, probe.Readiness)
	}
	s := current.Stopping
	by = earlier(by, s.By)
	hookPending := ctr.preStop() != nil && !s.PreStopDone
	switch {
	case s.Killed:
	case !s.SignalledAt.IsZero():
		if p.due(by) && p.due(s.SignalledAt.Add(minGracePeriod)) {
			p.want(opKill, ctr.Name)
		}
	case p.due(by) || inTurn && !hookPending:
		p.cancel(opPreStop, ctr.Name)
		p.want(opSignal, ctr.Name)
	case hookPending:
		p.want(opPreStop, ctr.Name)
	}
}

// cleanUp frees an ended run, and reports whether that is done.
func (p *planner) cleanUp(ctr PodContainer, ended *containerRun) bool {
	if ended.Removed {
		return true
	}
	// A late result of any of these must not land on the next run.
	busy := false
	for _, kind := range []opKind{opStart, opPostStart, opResize, opPreStop, opSignal, opKill} {
		if kind != opStart {
			p.cancel(kind, ctr.Name)
		}
		busy = busy || p.running(kind, ctr.Name)
	}
	if !busy {
		p.want(opRemove, ctr.Name)
	}
	return false
}
