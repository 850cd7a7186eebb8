package supervisor

import (
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// observed is everything that plan decides from, the pod's spec included.
type observed struct {
	*record
	jobs map[job]jobState
	// filesStale says that a volume's source changed since the volumes were written.
	filesStale bool
	// refreshAt is the earliest that stale files may be written again.
	refreshAt time.Time
	// membersMounted is how many containers the pod had when they were.
	membersMounted int
	// suspendBy, unless zero, is when the containers must have stopped for the host's shutdown.
	suspendBy time.Time
	// scheme is the runtime's name.
	scheme string
}

// decision is what plan wants done. Each action changes what is observed, so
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

type probeKey struct {
	container string
	attempt   int32
	kind      probe.Kind
}

// plan decides a pod's next steps. It is pure, so that recovery after a restart
// of the agent is a sync like any other.
func plan(o observed, now time.Time) decision {
	p := &planner{observed: o, now: now, members: Members(o.Pod)}
	switch {
	case o.Finished:
	case o.ending():
		p.planEnd()
	case p.outcomeKnown():
		p.do(beginEnd{by: now.Add(gracePeriod(o.Pod))})
	case !o.suspendBy.IsZero():
		p.stopAll(o.suspendBy, true)
	case o.Sandbox.Outdated:
		p.planNewSandbox()
	default:
		p.planLife()
	}
	if len(p.actions) == 0 {
		p.status = p.podStatus()
	}
	return p.decision
}

type planner struct {
	observed
	decision
	now     time.Time
	members []Member
}

func (p *planner) do(a action) { p.actions = append(p.actions, a) }

// due reports whether the time has come, and otherwise asks to be woken for it.
func (p *planner) due(at time.Time) bool {
	if !at.After(p.now) {
		return true
	}
	if p.wakeAt.IsZero() || at.Before(p.wakeAt) {
		p.wakeAt = at
	}
	return false
}

func (p *planner) want(kind jobKind, container string) { p.wantJob(runJob{job: job{kind, container}}) }

// wantJob starts a job unless it is in flight or backing off, and reports whether
// it is under way.
func (p *planner) wantJob(run runJob) bool {
	state := p.jobs[run.job]
	if state.running {
		return true
	}
	if !p.due(state.retryAt) {
		return false
	}
	p.do(run)
	return true
}

func (p *planner) cancel(kind jobKind, container string) {
	if state := p.jobs[job{kind, container}]; state.running && !state.cancelled {
		p.do(cancelJob{job{kind, container}})
	}
}

func (p *planner) running(kind jobKind, container string) bool {
	return p.jobs[job{kind, container}].running
}

func (p *planner) sandboxReady() bool {
	return p.Sandbox.Mounted && p.Sandbox.Started && !p.Sandbox.Stopped && !p.Sandbox.Outdated
}

func (p *planner) probe(m Member, current *run, kind probe.Kind) {
	// A probe keeps the address that it starts with, and an adopted container may have none yet.
	if kind.Of(m.Container) != nil && p.Sandbox.Started {
		p.probes = append(p.probes, probeKey{m.Name, current.Attempt, kind})
	}
}
