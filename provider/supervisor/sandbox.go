package supervisor

import (
	"context"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonSandboxChanged = "SandboxChanged"
	addressLost          = "The pod's address is no longer in the node's range"
	filesLost            = "The host removed the pod's files in memory, as logind does when the agent's user logs out"
)

// Volatile is a Runtime whose host may remove files from under a running pod. It is no Readdresser.
type Volatile interface {
	// FilesLost reports whether that has happened since StartSandbox. It is prompt.
	FilesLost(pod *v1.Pod) bool
}

func (p *pod) startSandbox() work {
	pod, in := p.Pod, p.inputs
	return func(ctx context.Context) (func(), error) {
		ips, err := p.runtime.StartSandbox(ctx, pod, in)
		if err != nil {
			return nil, err
		}
		return func() { p.Sandbox.noteStart(ips, p.nodeIPs) }, nil
	}
}

func (s *sandbox) noteStart(ips, nodeIPs []string) {
	s.Started, s.IPs, s.OnHost = true, ips, slices.Contains(ips, nodeIPs[0])
}

func (p *pod) stopSandbox() work {
	uid := p.Pod.UID
	return p.unlessLaunched(func(ctx context.Context) (func(), error) {
		if err := p.runtime.StopSandbox(ctx, uid); err != nil {
			return nil, err
		}
		return func() { p.Sandbox.Stopped = true }, nil
	})
}

func (p *pod) resetSandbox() work {
	pod := p.Pod
	return p.unlessLaunched(func(ctx context.Context) (func(), error) {
		if runtime, ok := p.runtime.(Readdresser); ok {
			if err := runtime.ResetSandbox(ctx, pod); err != nil {
				return nil, err
			}
		}
		return func() { p.renewSandbox(true) }, nil
	})
}

// unlessLaunched skips work that needs an empty sandbox if a launch turns out to have gone through.
func (p *pod) unlessLaunched(do work) work {
	intended := p.intendedRuns(Members(p.Pod)...)
	return func(ctx context.Context) (func(), error) {
		if launched, err := p.anyLaunched(ctx, intended); launched || err != nil {
			return nil, err
		}
		return do(ctx)
	}
}

// noticeLostSandbox starts the pod's set-up afresh if a reboot, or anything else
// that left no container alive, took its sandbox.
func (p *pod) noticeLostSandbox() {
	rebooted := p.Sandbox.BootID != p.bootID
	if p.ending() || p.anyAlive() || !rebooted && (!p.Sandbox.Started || p.runtime.HasSandbox(p.Pod)) {
		return
	}
	if p.Sandbox.Started {
		p.inform("", reasonSandboxChanged, "Pod sandbox changed, it will be killed and re-created.")
	}
	p.renewSandbox(rebooted || p.anyLost())
}

// noticeOutdatedSandbox has the sandbox replaced if nothing can reach it any more, or its files are gone.
func (p *pod) noticeOutdatedSandbox() {
	if !p.sandboxFailed() {
		return
	}
	p.log.Warn("the pod's sandbox must be replaced", "reason", p.whyOutdated(), "addresses", p.Sandbox.IPs)
	p.warn("", reasonSandboxChanged, p.whyOutdated()+", so its sandbox will be killed and re-created.")
	p.Sandbox.Outdated, p.unsaved = true, true
}

func (p *pod) sandboxFailed() bool {
	if p.ending() || !p.Sandbox.Started || p.Sandbox.Outdated {
		return false
	}
	switch runtime := p.runtime.(type) {
	case Volatile:
		return runtime.FilesLost(p.Pod)
	case Readdresser:
		return runtime.AddressesLost(p.Pod, p.Sandbox.IPs)
	}
	return false
}

func (s *Supervisor) whyOutdated() string {
	if _, ok := s.runtime.(Volatile); ok {
		return filesLost
	}
	return addressLost
}

// wakeFailedSandboxes asks for a sync of the pods that have lost their files, of which nothing else tells.
func (s *Supervisor) wakeFailedSandboxes() {
	if _, ok := s.runtime.(Volatile); !ok {
		return
	}
	for _, p := range s.all() {
		// A pod that is busy is looked at next time.
		if !p.mu.TryLock() {
			continue
		}
		failed := p.sandboxFailed()
		p.mu.Unlock()
		if failed {
			s.observer.PodChanged(p.uid)
		}
	}
}

// failIfInterrupted fails a pod when the node has to stop a container of it that may not run
// again. A clean exit on the signal would not mean that its work is done. Each step checks,
// since a launch in flight can still go through.
func (p *pod) failIfInterrupted() {
	suspended := !p.suspendBy.IsZero()
	if p.ending() || !suspended && !p.Sandbox.Outdated || !slices.ContainsFunc(Members(p.Pod), func(m Member) bool {
		return m.role != roleEphemeral && p.current(m.Name).alive() && m.restartPolicy(p.Pod) == v1.RestartPolicyNever
	}) {
		return
	}
	if suspended {
		p.Verdict = &verdict{Reason: provider.ReasonShutdown, Message: "Pod was terminated in response to imminent node shutdown."}
		beginEnd{p.suspendBy}.apply(p)
	} else {
		p.Verdict = &verdict{Reason: reasonSandboxChanged, Message: p.whyOutdated() + ", and its containers may not run again."}
		beginEnd{p.now().Add(gracePeriod(p.Pod))}.apply(p)
	}
}

// renewSandbox forgets the sandbox. With forgive, its end was none of the containers' doing,
// and they start again with no back-off.
func (p *pod) renewSandbox(forgive bool) {
	p.Sandbox, p.unsaved = sandbox{Generation: p.Sandbox.Generation + 1, BootID: p.bootID}, true
	for _, h := range p.Containers {
		if forgive && h.Current != nil {
			h.Current.Forgiven = true
		}
	}
}

// anyLost reports whether a container's latest run ended with nobody there to see how.
func (r *record) anyLost() bool {
	for _, h := range r.Containers {
		if h.Current.ended() && h.Current.Exit.Reason == provider.UnknownExit().Reason {
			return true
		}
	}
	return false
}
