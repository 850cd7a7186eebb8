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
	// of the kubelet rely on. One that cannot start holds up no other.
	nextInit := p.nextInitContainer()
	initialised := nextInit == len(p.checkpoint.Pod.Spec.InitContainers)
	var hookPending bool
	var lastStarting string
	for i, ctr := range p.containers {
		current := p.checkpoint.current(ctr.Name)
		inTurn := initialised || i <= nextInit
		switch {
		case current.alive():
			p.planRunning(ctr, current)
			hookPending = hookPending || (!current.PostStartDone && current.Stopping == nil)
		case current.ended() && !p.cleanUp(ctr, current):
			// The next run waits until the last has been removed.
		case !p.sandboxReady() || !p.checkpoint.needsRun(ctr) || !p.mayStart(ctr):
			// There is nothing to start, or not yet.
		case ctr.role == roleEphemeral:
			if len(ctr.VolumeMounts) == 0 || i < p.containersMounted {
				p.start(ctr, "")
			}
		case inTurn && !hookPending && p.backOffOver(ctr, current) && p.start(ctr, lastStarting):
			hookPending = ctr.postStart() != nil
			lastStarting = ctr.Name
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
func (p *planner) start(ctr PodContainer, after string) bool {
	key := opKey{opStart, ctr.Name}
	state, tried := p.operations[key]
	outdated := tried && state.image != ctr.Image
	switch {
	case outdated && state.running:
		p.cancel(opStart, ctr.Name)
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
	for i, ctr := range p.containers {
		if current := p.checkpoint.current(ctr.Name); ctr.role != roleEphemeral && current != nil && current.Generation == p.checkpoint.Sandbox.Generation {
			next = min(i, inits)
		}
	}
	for ; next < inits; next++ {
		ctr := p.containers[next]
		current := p.checkpoint.current(ctr.Name)
		if ctr.role == roleSidecar && !current.started() || ctr.role == roleInit && (!current.succeeded() || p.checkpoint.needsRun(ctr)) {
			break
		}
	}
	return next
}

// needsRun reports whether a container that is not alive is to run.
func (c *podCheckpoint) needsRun(ctr PodContainer) bool {
	current := c.current(ctr.Name)
	switch {
	case current == nil:
		return true
	case current.alive():
		return false
	case current.Stopping != nil && current.Stopping.Restart:
		return true
	case ctr.role == roleInit && current.Generation != c.Sandbox.Generation && ctr.restartPolicy(c.Pod) != v1.RestartPolicyNever:
		return true
	default:
		return ctr.restartsAfter(c.Pod, current.Exit.ExitCode)
	}
}

func (c *podCheckpoint) awaitsRestart(ctr PodContainer) bool {
	return c.current(ctr.Name).ended() && !c.terminating() && c.needsRun(ctr)
}

// outcomeKnown reports whether an init container failed for good, or every main
// container is done.
func (p *planner) outcomeKnown() bool {
	done := func(ctr PodContainer) bool {
		return p.checkpoint.current(ctr.Name).ended() && !p.checkpoint.needsRun(ctr)
	}
	initFailed := slices.ContainsFunc(p.containers, func(ctr PodContainer) bool {
		return ctr.role == roleInit && done(ctr) && !p.checkpoint.current(ctr.Name).succeeded()
	})
	mainLeft := slices.ContainsFunc(p.containers, func(ctr PodContainer) bool { return ctr.role == roleMain && !done(ctr) })
	return initFailed || !mainLeft
}

// backOff is how long to wait after the end of a run.
func backOff(ctr PodContainer, last *containerRun) time.Duration {
	if last == nil || last.ResetBackOff || last.Image != ctr.Image || last.EndedAt.Sub(last.Since) > backOffResetAfter {
		return 0
	}
	return last.BackOff
}

func (p *planner) backOffOver(ctr PodContainer, last *containerRun) bool {
	delay := backOff(ctr, last)
	if delay == 0 || p.due(last.EndedAt.Add(delay)) {
		return true
	}
	if !last.BackOffReported {
		p.do(reportBackOff{ctr.Name})
	}
	return false
}

// planRunning plans for a live container of a pod that is not terminating.
func (p *planner) planRunning(ctr PodContainer, current *containerRun) {
	switch {
	case current.Stopping != nil:
		p.stop(ctr, current, current.Stopping.By, true)
	case current.Fault != "":
		p.do(p.stopForFault(ctr, current.Fault))
	case current.Image != ctr.Image && ctr.role != roleInit:
		p.restart(ctr, "definition changed, will be restarted")
	case p.planResize(ctr, current):
		// The container is being restarted for its new size.
	case !current.PostStartDone:
		p.want(opPostStart, ctr.Name)
	case !current.StartupPassed && ctr.StartupProbe == nil:
		if p.due(current.SteadyAt) {
			p.do(passStartup{ctr.Name})
		}
	case !current.StartupPassed:
		p.probe(ctr, current, probe.Startup)
	default:
		p.probe(ctr, current, probe.Liveness)
		p.probe(ctr, current, probe.Readiness)
		if awaitsProof(ctr, current) && p.due(current.Since.Add(provingTime)) {
			p.do(passReadiness{ctr.Name})
		}
	}
}

// restart stops a live container, which then runs again whatever its restart policy.
func (p *planner) restart(ctr PodContainer, why string) {
	progress := stopProgress{By: p.now.Add(GracePeriod(p.checkpoint.Pod)), Restart: true}
	p.do(beginStop{container: ctr.Name, progress: progress, message: "Container " + ctr.Name + " " + why})
}

func (p *planner) stopForFault(ctr PodContainer, f containerFault) beginStop {
	grace := GracePeriod(p.checkpoint.Pod)
	if f == faultPostStart {
		return beginStop{container: ctr.Name, progress: stopProgress{By: p.now.Add(grace)}, message: "FailedPostStartHook"}
	}
	failed := ctr.LivenessProbe
	if f == faultStartup {
		failed = ctr.StartupProbe
	}
	if failed != nil && failed.TerminationGracePeriodSeconds != nil {
		grace = seconds(*failed.TerminationGracePeriodSeconds)
	}
	restart := ctr.restartPolicy(p.checkpoint.Pod) != v1.RestartPolicyNever
	message := fmt.Sprintf("Container %s failed %s probe", ctr.Name, f)
	if restart {
		message += ", will be restarted"
	}
	return beginStop{container: ctr.Name, progress: stopProgress{By: p.now.Add(grace), Restart: restart}, message: message}
}

// resized reports whether the spec asks for another amount of a resource than the run has.
func resized(ctr PodContainer, r *containerRun, name v1.ResourceName) bool {
	return !ctr.Resources.Requests[name].Equal(r.Resources.Requests[name]) || !ctr.Resources.Limits[name].Equal(r.Resources.Limits[name])
}

// planResize brings a live container to the resources of its spec, and reports
// whether that takes a restart.
func (p *planner) planResize(ctr PodContainer, current *containerRun) bool {
	if !resized(ctr, current, v1.ResourceCPU) && !resized(ctr, current, v1.ResourceMemory) {
		if state, tried := p.operations[opKey{opResize, ctr.Name}]; tried && !state.running {
			p.do(forgetOp{opKey{opResize, ctr.Name}})
		}
		return false
	}
	if !slices.ContainsFunc(ctr.ResizePolicy, func(policy v1.ContainerResizePolicy) bool {
		return policy.RestartPolicy == v1.RestartContainer && resized(ctr, current, policy.ResourceName)
	}) {
		p.want(opResize, ctr.Name)
		return false
	}
	p.restart(ctr, "resize requires restart")
	return true
}

func (p *planner) resizeError() string {
	for _, ctr := range p.containers {
		if state := p.operations[opKey{opResize, ctr.Name}]; state.failures > 0 && p.checkpoint.current(ctr.Name).alive() {
			return state.message
		}
	}
	return ""
}
