package supervisor

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// The kubelet's CrashLoopBackOff: the first restart is immediate, the delay then
// doubles, and a run of some length resets it.
const (
	initialBackOff    = 10 * time.Second
	backOffResetAfter = 10 * time.Minute
)

// planSync keeps a pod that is not terminating as its spec says.
func (p *planner) planSync() {
	if p.offline == nil {
		p.planSandbox()
	}
	// Containers start in order, each after the hook of the one before, as users
	// of the kubelet rely on. One that cannot start holds nobody up.
	nextInit := p.nextInitContainer()
	initialised := nextInit == len(p.checkpoint.Pod.Spec.InitContainers)
	var hookPending bool
	var lastStarting string
	for i, m := range p.members {
		current := p.checkpoint.current(m.Name)
		inTurn := initialised || i <= nextInit
		switch {
		case current.alive():
			p.planRunning(m, current)
			hookPending = hookPending || (!current.PostStartDone && current.Stopping == nil)
		case current.ended() && !p.cleanUp(m, current):
		case !p.sandboxReady() || !p.checkpoint.needsRun(m) || !p.mayStart(m):
		case m.role == roleEphemeral:
			if len(m.VolumeMounts) == 0 || i < p.membersMounted {
				p.start(m, "")
			}
		case inTurn && !hookPending && p.backOffOver(m, current) && p.start(m, lastStarting):
			hookPending = m.postStart() != nil
			lastStarting = m.Name
		}
	}
}

// planSandbox mounts the volumes and keeps them fresh, and then starts the sandbox.
func (p *planner) planSandbox() {
	sandbox := p.checkpoint.Sandbox
	if !sandbox.Mounted || p.filesStale && (p.running(opMount, "") || p.due(p.refreshAt)) {
		p.want(opMount, "")
	}
	if sandbox.Mounted && !sandbox.Started {
		p.want(opStartSandbox, "")
	}
}

// start wants a new run of the container, and reports whether one is under way.
func (p *planner) start(m Member, after string) bool {
	key := opKey{opStart, m.Name}
	state, tried := p.operations[key]
	outdated := tried && state.image != m.Image
	switch {
	case outdated && state.running:
		p.cancel(opStart, m.Name)
		return true
	case outdated:
		p.do(forgetOp{key})
		return true
	case p.wantOp(startOp{key, after}):
		return true
	case state.reason == ReasonImagePull && p.due(state.failedAt.Add(pullErrorShown)):
		p.do(reportPullBackOff{key})
	}
	return false
}

// nextInitContainer is the index of the init container that the pod waits for, or their
// number once it is initialised. A sidecar that crashes later does not undo that.
func (p *planner) nextInitContainer() int {
	inits := len(p.checkpoint.Pod.Spec.InitContainers)
	next := 0
	for i, m := range p.members {
		if current := p.checkpoint.current(m.Name); m.role != roleEphemeral && current != nil && current.Generation == p.checkpoint.Sandbox.Generation {
			next = min(i, inits)
		}
	}
	for ; next < inits; next++ {
		m := p.members[next]
		current := p.checkpoint.current(m.Name)
		if m.role == roleSidecar && !current.started() || m.role == roleInit && (!current.succeeded() || p.checkpoint.needsRun(m)) {
			break
		}
	}
	return next
}

// needsRun reports whether a container that is not alive is to run.
func (c *podCheckpoint) needsRun(m Member) bool {
	current := c.current(m.Name)
	switch {
	case current == nil:
		return true
	case current.alive():
		return false
	case current.Stopping != nil && current.Stopping.Restart:
		return true
	case m.role == roleInit && current.Generation != c.Sandbox.Generation && m.restartPolicy(c.Pod) != v1.RestartPolicyNever:
		return true
	default:
		return m.restartsAfter(c.Pod, current.Exit.ExitCode)
	}
}

func (c *podCheckpoint) awaitsRestart(m Member) bool {
	return c.current(m.Name).ended() && !c.terminating() && c.needsRun(m)
}

// outcomeKnown reports whether an init container failed for good, or every main
// container is done.
func (p *planner) outcomeKnown() bool {
	done := func(m Member) bool { return p.checkpoint.current(m.Name).ended() && !p.checkpoint.needsRun(m) }
	return slices.ContainsFunc(p.members, func(m Member) bool {
		return m.role == roleInit && done(m) && !p.checkpoint.current(m.Name).succeeded()
	}) || !slices.ContainsFunc(p.members, func(m Member) bool {
		return m.role == roleMain && !done(m)
	})
}

// backOff is how long to wait after the end of a run.
func backOff(m Member, last *containerRun) time.Duration {
	if last == nil || last.ResetBackOff || last.Image != m.Image || last.EndedAt.Sub(last.Since) > backOffResetAfter {
		return 0
	}
	return last.BackOff
}

func (p *planner) backOffOver(m Member, last *containerRun) bool {
	delay := backOff(m, last)
	if delay == 0 || p.due(last.EndedAt.Add(delay)) {
		return true
	}
	if !last.BackOffReported {
		p.do(reportBackOff{m.Name})
	}
	return false
}

// planRunning looks after a live container of a pod that is not terminating.
func (p *planner) planRunning(m Member, current *containerRun) {
	switch {
	case current.Stopping != nil:
		p.stop(m, current, current.Stopping.By, true)
	case current.Fault != "":
		p.do(p.stopForFault(m, current.Fault))
	case current.Image != m.Image && m.role != roleInit:
		p.do(beginStop{
			container: m.Name,
			progress:  stopProgress{By: p.now.Add(gracePeriod(p.checkpoint.Pod)), Restart: true},
			message:   fmt.Sprintf("Container %s definition changed, will be restarted", m.Name),
		})
	case p.planResize(m, current):
	case !current.PostStartDone:
		p.want(opPostStart, m.Name)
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

func (p *planner) stopForFault(m Member, f containerFault) beginStop {
	grace := gracePeriod(p.checkpoint.Pod)
	if f == faultPostStart {
		return beginStop{container: m.Name, progress: stopProgress{By: p.now.Add(grace)}, message: "FailedPostStartHook"}
	}
	failed := m.LivenessProbe
	if f == faultStartup {
		failed = m.StartupProbe
	}
	if failed != nil && failed.TerminationGracePeriodSeconds != nil {
		grace = seconds(*failed.TerminationGracePeriodSeconds)
	}
	restart := m.restartPolicy(p.checkpoint.Pod) != v1.RestartPolicyNever
	message := fmt.Sprintf("Container %s failed %s probe", m.Name, f)
	if restart {
		message += ", will be restarted"
	}
	return beginStop{container: m.Name, progress: stopProgress{By: p.now.Add(grace), Restart: restart}, message: message}
}
