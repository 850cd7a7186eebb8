package supervisor

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// The kubelet's CrashLoopBackOff: the first restart is immediate, the delay then
// doubles, and a run of some length is forgiven all earlier ones.
const (
	firstBackOff      = 10 * time.Second
	backOffResetAfter = 10 * time.Minute
)

// planLife keeps a pod that is not ending running as its spec says.
func (p *planner) planLife() {
	if !p.Sandbox.Mounted || p.filesStale && (p.running(jobMount, "") || p.due(p.refreshAt)) {
		p.want(jobMount, "")
	}
	if p.Sandbox.Mounted && !p.Sandbox.Started {
		p.want(jobStartSandbox, "")
	}
	// Containers start in order, each after the hook of the one before, as users
	// of the kubelet rely on. One that cannot start holds nobody up.
	turn, hookPending, lastStarting := p.initTurn(), false, ""
	for i, m := range p.members {
		current := p.current(m.Name)
		inTurn := turn == len(p.Pod.Spec.InitContainers) || i <= turn
		switch {
		case current.alive():
			p.tend(m, current)
			hookPending = hookPending || (!current.PostStartDone && current.Stopping == nil)
		case current.ended() && !p.cleanUp(m, current):
		case !p.sandboxReady() || !p.needsRun(m):
		case m.role == roleEphemeral:
			if len(m.VolumeMounts) == 0 || i < p.membersMounted {
				p.start(m, "")
			}
		case inTurn && !hookPending && p.backOffOver(m, current) && p.start(m, lastStarting):
			hookPending, lastStarting = m.postStart() != nil, m.Name
		}
	}
}

// start wants a new run of the container, and reports whether one is under way.
func (p *planner) start(m Member, after string) bool {
	j := job{jobStart, m.Name}
	state, tried := p.jobs[j]
	outdated := tried && state.image != m.Image
	switch {
	case outdated && state.running:
		p.cancel(jobStart, m.Name)
		return true
	case outdated:
		p.do(forgetJob{j})
		return true
	case p.wantJob(runJob{j, after}):
		return true
	case state.reason == ReasonImagePull && p.due(state.failedAt.Add(pullErrorShown)):
		p.do(announcePullBackOff{j})
	}
	return false
}

// initTurn is the index of the init container that the pod waits for, or their
// number once it is initialised. A sidecar that crashes later takes no turn back.
func (p *planner) initTurn() int {
	inits := len(p.Pod.Spec.InitContainers)
	turn := 0
	for i, m := range p.members {
		if current := p.current(m.Name); m.role != roleEphemeral && current != nil && current.Generation == p.Sandbox.Generation {
			turn = min(i, inits)
		}
	}
	for ; turn < inits; turn++ {
		m := p.members[turn]
		current := p.current(m.Name)
		if m.role == roleSidecar && !current.started() || m.role == roleInit && (!current.succeeded() || p.needsRun(m)) {
			break
		}
	}
	return turn
}

// needsRun reports whether a container that is not alive is owed a run.
func (r *record) needsRun(m Member) bool {
	current := r.current(m.Name)
	switch {
	case current == nil:
		return true
	case current.alive():
		return false
	case current.Stopping != nil && current.Stopping.Restart:
		return true
	case m.role == roleInit && current.Generation != r.Sandbox.Generation && m.restartPolicy(r.Pod) != v1.RestartPolicyNever:
		return true
	default:
		return m.restartsAfter(r.Pod, current.Exit.ExitCode)
	}
}

func (r *record) awaitsRestart(m Member) bool {
	return r.current(m.Name).ended() && !r.ending() && r.needsRun(m)
}

// outcomeKnown reports whether an init container failed for good, or every main
// container is done.
func (p *planner) outcomeKnown() bool {
	done := func(m Member) bool { return p.current(m.Name).ended() && !p.needsRun(m) }
	return slices.ContainsFunc(p.members, func(m Member) bool {
		return m.role == roleInit && done(m) && !p.current(m.Name).succeeded()
	}) || !slices.ContainsFunc(p.members, func(m Member) bool {
		return m.role == roleMain && !done(m)
	})
}

// backOff is how long to wait after the end of a run.
func backOff(m Member, last *run) time.Duration {
	if last == nil || last.Forgiven || last.Image != m.Image || last.EndedAt.Sub(last.Since) > backOffResetAfter {
		return 0
	}
	return last.BackOff
}

func (p *planner) backOffOver(m Member, last *run) bool {
	delay := backOff(m, last)
	if delay == 0 || p.due(last.EndedAt.Add(delay)) {
		return true
	}
	if !last.BackOffAnnounced {
		p.do(announceBackOff{m.Name})
	}
	return false
}

// tend looks after a live container of a pod that is not ending.
func (p *planner) tend(m Member, current *run) {
	switch {
	case current.Stopping != nil:
		p.stop(m, current, current.Stopping.By, true)
	case current.Fault != "":
		p.do(p.stopForFault(m, current.Fault))
	case current.Image != m.Image && m.role != roleInit:
		p.do(beginStop{
			container: m.Name,
			stopping:  stopping{By: p.now.Add(gracePeriod(p.Pod)), Restart: true},
			message:   fmt.Sprintf("Container %s definition changed, will be restarted", m.Name),
		})
	case p.planResize(m, current):
	case !current.PostStartDone:
		p.want(jobPostStart, m.Name)
	case !current.StartupPassed && m.StartupProbe == nil:
		if p.due(current.SteadyAt) {
			p.do(passStartup{m.Name})
		}
	case !current.StartupPassed:
		p.probe(m, current, probe.Startup)
	default:
		p.probe(m, current, probe.Liveness)
		p.probe(m, current, probe.Readiness)
		if awaitsProof(m, current) && p.due(current.Since.Add(provingTime)) {
			p.do(passReadiness{m.Name})
		}
	}
}

func (p *planner) stopForFault(m Member, f fault) beginStop {
	grace := gracePeriod(p.Pod)
	if f == faultPostStart {
		return beginStop{container: m.Name, stopping: stopping{By: p.now.Add(grace)}, message: "FailedPostStartHook"}
	}
	failed := m.LivenessProbe
	if f == faultStartup {
		failed = m.StartupProbe
	}
	if failed != nil && failed.TerminationGracePeriodSeconds != nil {
		grace = seconds(*failed.TerminationGracePeriodSeconds)
	}
	restart := m.restartPolicy(p.Pod) != v1.RestartPolicyNever
	message := fmt.Sprintf("Container %s failed %s probe", m.Name, f)
	if restart {
		message += ", will be restarted"
	}
	return beginStop{container: m.Name, stopping: stopping{By: p.now.Add(grace), Restart: restart}, message: message}
}
