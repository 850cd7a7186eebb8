package supervisor

import (
	"cmp"
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonSandboxChanged = "SandboxChanged"
	// sandboxRefreshPeriod paces the calls of RefreshSandbox. The uplink may come with no API server behind it, so no Sync need follow.
	sandboxRefreshPeriod = 5 * time.Second
)

func (w *podWorker) startSandbox() opFunc {
	pod, inputs := w.checkpoint.Pod, w.inputs
	return func(ctx context.Context) (func(), error) {
		// The node's addresses may change at any point of the start, as at the end of an outage.
		before := w.supervisor.nodeIPs()
		ips, err := w.runtime.StartSandbox(ctx, pod, inputs)
		return func() {
			w.checkpoint.Sandbox.recordStart(ips, slices.Concat(before, w.supervisor.nodeIPs()))
			w.sandboxComplete = false
		}, err
	}
}

func (s *sandboxCheckpoint) recordStart(ips, nodeIPs []string) {
	s.Started = true
	s.IPs = ips
	s.OnHost = len(ips) > 0 && slices.Contains(nodeIPs, ips[0])
}

// refreshSandbox reports whether the sandbox still lacks something that may come later.
func (w *podWorker) refreshSandbox() (incomplete bool) {
	c := w.checkpoint
	if w.sandboxComplete || w.inputs == nil || c.terminating() || !c.Sandbox.Started || c.Sandbox.Outdated {
		return false
	}
	var err error
	if w.sandboxComplete, err = w.runtime.RefreshSandbox(c.Pod, w.inputs); err != nil {
		w.log.Warn("cannot bring the pod's sandbox up to date", "error", err)
	}
	return !w.sandboxComplete
}

// newNodeIPs returns the node's addresses if the pod is on the host's network and has others.
func (w *podWorker) newNodeIPs() []string {
	if c := w.checkpoint; c.Sandbox.OnHost && !c.Finished {
		if ips := w.supervisor.nodeIPs(); !slices.Equal(ips, c.Sandbox.IPs) {
			return ips
		}
	}
	return nil
}

// followNodeIPs keeps a pod on the host's network at the node's addresses. Those may have
// changed since the checkpoint was saved, and until the Node is registered they follow the uplink.
func (w *podWorker) followNodeIPs() {
	if ips := w.newNodeIPs(); len(ips) > 0 {
		w.checkpoint.Sandbox.IPs = ips
		// A probe keeps the address that it starts with. The step starts them again.
		w.runProbes(nil)
	}
}

func (w *podWorker) stopSandbox() opFunc {
	return w.unlessLaunched(func(ctx context.Context) (func(), error) {
		err := w.runtime.StopSandbox(ctx, w.uid)
		return func() { w.checkpoint.Sandbox.Stopped = true }, err
	})
}

func (w *podWorker) resetSandbox() opFunc {
	pod := w.checkpoint.Pod
	return w.unlessLaunched(func(ctx context.Context) (func(), error) {
		err := w.runtime.ResetSandbox(ctx, pod)
		return func() { w.renewSandbox(true) }, err
	})
}

// unlessLaunched skips an operation that needs an empty sandbox if a launch turns out to have gone through.
func (w *podWorker) unlessLaunched(do opFunc) opFunc {
	intended := w.intendedRuns(PodContainers(w.checkpoint.Pod)...)
	return func(ctx context.Context) (func(), error) {
		if launched, err := w.anyLaunched(ctx, intended); launched || err != nil {
			return nil, err
		}
		return do(ctx)
	}
}

// renewSandboxIfLost starts the pod's set-up afresh if a reboot, or anything else
// that left no container alive, took its sandbox.
func (w *podWorker) renewSandboxIfLost() {
	c := w.checkpoint
	if c.terminating() || c.anyAlive() {
		return
	}
	rebooted := c.Sandbox.BootID != w.supervisor.bootID
	if !rebooted && (!c.Sandbox.Started || w.runtime.HasSandbox(c.Pod)) {
		return
	}
	if c.Sandbox.Started {
		w.event("", reasonSandboxChanged, "Pod sandbox changed, it will be killed and re-created.")
	}
	w.renewSandbox(rebooted || c.anyLost())
}

// renewSandbox forgets the sandbox. With resetBackOff, its end was none of the
// containers' doing, and they start again at once.
func (w *podWorker) renewSandbox(resetBackOff bool) {
	w.checkpoint.Sandbox = sandboxCheckpoint{Generation: w.checkpoint.Sandbox.Generation + 1, BootID: w.supervisor.bootID}
	w.mustSave = true
	for _, history := range w.checkpoint.Containers {
		if resetBackOff && history.Current != nil {
			history.Current.ResetBackOff = true
		}
	}
}

// checkSandbox has a broken sandbox replaced.
func (w *podWorker) checkSandbox() {
	problem := w.sandboxProblem()
	if problem == "" {
		return
	}
	sandbox := &w.checkpoint.Sandbox
	w.log.Warn("the pod's sandbox must be replaced", "reason", problem, "addresses", sandbox.IPs)
	w.warning("", reasonSandboxChanged, problem+", so its sandbox will be killed and re-created.")
	sandbox.Outdated = true
	sandbox.Problem = problem
	w.mustSave = true
}

// sandboxProblem is empty for a pod with no inputs: its containers are better left
// running, as no new sandbox could be made.
func (w *podWorker) sandboxProblem() string {
	c := w.checkpoint
	if w.inputs == nil || c.terminating() || !c.Sandbox.Started || c.Sandbox.Outdated {
		return ""
	}
	return w.runtime.SandboxProblem(c.Pod, c.Sandbox.IPs)
}

// stepStaleSandboxes finds the sandboxes that are out of date with no notice, as when the
// node's addresses or pod CIDRs change.
func (s *Supervisor) stepStaleSandboxes() {
	for _, w := range s.allWorkers() {
		// Node must not wait for a busy pod, whose next step makes the same check.
		if !w.mu.TryLock() {
			w.requestStep()
			continue
		}
		if w.sandboxProblem() != "" || len(w.newNodeIPs()) > 0 {
			w.requestStep()
		}
		w.mu.Unlock()
	}
}

// failIfInterrupted fails a pod when the node has to stop a container of it that may not run
// again. A clean exit on the signal would not mean that its work is done. Each step checks,
// since a launch in flight can still go through.
func (w *podWorker) failIfInterrupted() {
	c := w.checkpoint
	suspended := !w.suspendBy.IsZero()
	if c.terminating() || !suspended && !c.Sandbox.Outdated {
		return
	}
	runsOnlyOnce := func(ctr PodContainer) bool {
		return ctr.role != roleEphemeral && c.current(ctr.Name).alive() && ctr.restartPolicy(c.Pod) == v1.RestartPolicyNever
	}
	if !slices.ContainsFunc(PodContainers(c.Pod), runsOnlyOnce) {
		return
	}
	if suspended {
		c.Failure = &podFailure{Reason: provider.ReasonShutdown, Message: "Pod was terminated in response to imminent node shutdown."}
		beginTermination{w.suspendBy}.apply(w)
		return
	}
	problem := cmp.Or(c.Sandbox.Problem, "The pod's sandbox must be replaced")
	c.Failure = &podFailure{Reason: reasonSandboxChanged, Message: problem + ", and its containers may not run again."}
	beginTermination{c.now().Add(GracePeriod(c.Pod))}.apply(w)
}

// anyLost reports whether a container's latest run ended with nobody there to see how.
func (c *podCheckpoint) anyLost() bool {
	for _, history := range c.Containers {
		if history.Current.ended() && history.Current.Exit.Reason == provider.UnknownExit().Reason {
			return true
		}
	}
	return false
}
