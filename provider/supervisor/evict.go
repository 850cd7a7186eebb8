package supervisor

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// ActivePod is a pod that has not finished.
type ActivePod struct {
	Pod *v1.Pod
	// Containers are those that run.
	Containers []Container
	// Resources holds what each of them has now, by name. That is not its spec's until a resize is done.
	Resources map[string]v1.ResourceRequirements
	Ending    bool
}

// Active lists the pods that may hold resources.
func (s *Supervisor) Active() []ActivePod {
	var active []ActivePod
	for _, p := range s.all() {
		p.mu.Lock()
		pod, finished := ActivePod{Pod: p.Pod, Ending: p.ending()}, p.Finished
		p.mu.Unlock()
		if finished {
			continue
		}
		pod.Resources = map[string]v1.ResourceRequirements{}
		for _, r := range p.liveRuns() {
			pod.Containers, pod.Resources[r.Spec.Name] = append(pod.Containers, r.Container), r.resources
		}
		active = append(active, pod)
	}
	return active
}

// DeadLog is the log of a run that has ended. Its files may be gone already.
type DeadLog struct {
	Pod       *v1.Pod
	Container string
	Attempt   int32
	Path      string
	// PodFinished says that none of the pod's containers will run again.
	PodFinished bool
}

// DeadLogs lists the logs that nothing writes to any more.
func (s *Supervisor) DeadLogs() []DeadLog {
	var logs []DeadLog
	for _, p := range s.all() {
		p.mu.Lock()
		for name, h := range p.Containers {
			for _, r := range []*run{h.Previous, h.Current} {
				if r.ended() {
					logs = append(logs, DeadLog{p.Pod, name, r.Attempt, s.logPath(p.Pod, name, r.Attempt), p.Finished})
				}
			}
		}
		p.mu.Unlock()
	}
	return logs
}

// LogID is the container ID in the name of the link to a run's log.
func LogID(pod types.UID, container string, attempt int32) string {
	return newContainerID(runID(pod, container, attempt))
}

// Kill ends a run as the kernel would for want of memory: with no hook and no grace
// period. The restart policy says what follows.
func (s *Supervisor) Kill(ctx context.Context, c Container) error { return s.keeper.Kill(ctx, c.ID) }

// Eviction says why a pod has to go.
type Eviction struct {
	Message string
	// OwnLimit says that the pod went past a limit of its own, which is no disruption.
	OwnLimit bool
}

// Evict ends a pod with no grace period, and fails it. One that is ending anyway
// only loses the rest of its grace period.
func (s *Supervisor) Evict(uid types.UID, why Eviction) {
	p := s.find(uid)
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.ending() {
		p.Verdict = &verdict{Reason: provider.ReasonEvicted, Message: why.Message, OwnLimit: why.OwnLimit}
		p.log.Warn("evicting the pod", "message", why.Message)
		p.warn("", provider.ReasonEvicted, why.Message)
	}
	beginEnd{p.now()}.apply(p)
	p.observer.PodChanged(uid)
}
