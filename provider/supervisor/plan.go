package supervisor

import (
	"cmp"
	"fmt"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// planInput is everything that plan decides from, the pod's spec included.
type planInput struct {
	checkpoint *podCheckpoint
	operations map[opKey]opState
	// offline is nil once the pod has its inputs.
	offline *offlineState
	// filesStale says that a volume's source changed since the volumes were written.
	filesStale bool
	// refreshAt is the earliest that stale files may be written again.
	refreshAt time.Time
	// renewingVolumes says that no container is to start yet, as its token may be about to arrive.
	renewingVolumes bool
	// containersMounted is how many containers the pod had when its volumes were last written.
	containersMounted int
	// suspendBy, unless zero, is when the containers must have stopped for the host's shutdown.
	suspendBy time.Time
	// scheme is the runtime's name.
	scheme string
}

// decision is what plan wants done. Each action changes the next planInput, so
// applying them and planning again comes to rest.
type decision struct {
	actions []action
	// probes are those that should be running.
	probes []probeKey
	// status is set only once there is no action left.
	status provider.Status
	// wakeAt is when to plan again if nothing happens; zero for never.
	wakeAt time.Time
}

// wakeBy brings wakeAt forward.
func (d *decision) wakeBy(at time.Time) {
	if d.wakeAt.IsZero() || at.Before(d.wakeAt) {
		d.wakeAt = at
	}
}

type probeKey struct {
	container string
	attempt   int32
	kind      probe.Kind
}

// plan decides what to do next for a pod. It is pure, so that recovery after a restart
// of the agent is a step like any other.
func plan(in planInput, now time.Time) decision {
	p := newPlanner(in, now)
	switch c := in.checkpoint; {
	case c.Finished:
	case c.terminating():
		p.planTermination()
	case p.outcomeKnown():
		p.do(beginTermination{by: now.Add(GracePeriod(c.Pod))})
	case !in.suspendBy.IsZero():
		p.stopAll(in.suspendBy, true)
	case c.Sandbox.Outdated:
		p.planNewSandbox()
	default:
		p.planSync()
	}
	if len(p.decision.actions) == 0 {
		p.decision.status = p.podStatus()
	}
	return p.decision
}

// planner is one call of plan.
type planner struct {
	planInput
	now        time.Time
	containers []PodContainer
	decision   decision
}

func newPlanner(in planInput, now time.Time) *planner {
	return &planner{planInput: in, now: now, containers: PodContainers(in.checkpoint.Pod)}
}

func (p *planner) do(a action) { p.decision.actions = append(p.decision.actions, a) }

// due reports whether the time has come, and otherwise asks to be woken for it.
func (p *planner) due(at time.Time) bool {
	if !at.After(p.now) {
		return true
	}
	p.decision.wakeBy(at)
	return false
}

func (p *planner) want(kind opKind, container string) {
	p.wantOp(startOp{opKey: opKey{kind, container}})
}

// wantOp starts an operation unless it is in flight or backing off, and reports whether
// it is under way.
func (p *planner) wantOp(op startOp) bool {
	state := p.operations[op.opKey]
	if state.running {
		return true
	}
	if !p.due(state.retryAt) {
		return false
	}
	p.do(op)
	return true
}

func (p *planner) cancel(kind opKind, container string) {
	if state := p.operations[opKey{kind, container}]; state.running && !state.cancelled {
		p.do(cancelOp{opKey{kind, container}})
	}
}

func (p *planner) running(kind opKind, container string) bool {
	return p.operations[opKey{kind, container}].running
}

func (p *planner) sandboxReady() bool {
	sandbox := p.checkpoint.Sandbox
	return sandbox.Mounted && sandbox.Started && !sandbox.Stopped && !sandbox.Outdated
}

func (p *planner) probe(ctr PodContainer, current *containerRun, kind probe.Kind) {
	// A probe keeps the address that it starts with, and an adopted container may have none yet.
	if kind.Of(ctr.Container) != nil && p.checkpoint.Sandbox.Started && !p.awaitsFirstSync() {
		p.decision.probes = append(p.decision.probes, probeKey{ctr.Name, current.Attempt, kind})
	}
}

// action is one step of a decision. It is applied with the worker locked, and never waits.
type action interface {
	apply(w *podWorker)
}

// startOp starts an operation in the background.
type startOp struct {
	opKey
	// after names the container whose start in flight this start has to follow, if any.
	after string
}

func (a startOp) apply(w *podWorker) { w.startOperation(a) }

// cancelOp asks an operation in flight to give up.
type cancelOp struct{ opKey }

func (a cancelOp) apply(w *podWorker) {
	state := w.operations[a.opKey]
	state.cancelled = true
	state.cancel()
	w.operations[a.opKey] = state
}

// forgetOp drops the failures of an operation that is no longer wanted.
type forgetOp struct{ opKey }

func (a forgetOp) apply(w *podWorker) { delete(w.operations, a.opKey) }

// beginTermination starts the pod's termination, or brings its deadline forward.
type beginTermination struct{ by time.Time }

func (a beginTermination) apply(w *podWorker) {
	if !w.checkpoint.Finished && (!w.checkpoint.terminating() || a.by.Before(w.checkpoint.TerminateBy)) {
		w.checkpoint.TerminateBy = a.by
		w.mustSave = true
	}
}

// beginStop decides that a live container is to stop.
type beginStop struct {
	container string
	progress  stopProgress
	message   string
}

func (a beginStop) apply(w *podWorker) {
	w.checkpoint.current(a.container).Stopping = &a.progress
	w.mustSave = true
	w.event(a.container, "Killing", a.message)
}

// passStartup marks a container that has no startup probe as started.
type passStartup struct{ container string }

func (a passStartup) apply(w *podWorker) {
	w.checkpoint.current(a.container).StartupPassed = true
	w.mustSave = true
}

// passReadiness makes a container that has no readiness probe ready.
type passReadiness struct{ container string }

func (a passReadiness) apply(w *podWorker) {
	w.checkpoint.current(a.container).Ready = true
	w.mustSave = true
}

// reportBackOff records the event of a CrashLoopBackOff, once for each run.
type reportBackOff struct{ container string }

func (a reportBackOff) apply(w *podWorker) {
	w.checkpoint.current(a.container).BackOffReported = true
	w.warning(a.container, "BackOff",
		fmt.Sprintf("Back-off restarting failed container %s in pod %s", a.container, formatPod(w.checkpoint.Pod)))
}

// reportPullBackOff turns ErrImagePull into ImagePullBackOff.
type reportPullBackOff struct{ opKey }

func (a reportPullBackOff) apply(w *podWorker) {
	state := w.operations[a.opKey]
	notice := fmt.Sprintf("Back-off pulling image %q", cmp.Or(state.failedImage, state.image))
	state.message = fmt.Sprintf("%s: %s: %s", notice, state.reason, state.message)
	state.reason = "ImagePullBackOff"
	w.operations[a.opKey] = state
	w.event(a.container, "BackOff", notice)
	w.warning(a.container, "Failed", "Error: "+state.reason)
}

// finish records that nothing of the pod runs, or ever will.
type finish struct{}

func (finish) apply(w *podWorker) {
	w.checkpoint.Finished = true
	w.mustSave = true
	w.inputs = nil
}
