package supervisor

import (
	"context"
	"syscall"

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
	// ImageIDs are those of its containers' latest runs.
	ImageIDs []string
	// Terminating says that the pod's termination has begun.
	Terminating bool
}

// Active lists the pods that may hold resources.
func (s *Supervisor) Active() []ActivePod {
	var active []ActivePod
	for _, w := range s.allWorkers() {
		w.mu.Lock()
		pod := ActivePod{Pod: w.checkpoint.Pod, Terminating: w.checkpoint.terminating(), Resources: map[string]v1.ResourceRequirements{}}
		for _, history := range w.checkpoint.Containers {
			if run := history.Current; run != nil && run.ImageID != "" {
				pod.ImageIDs = append(pod.ImageIDs, run.ImageID)
			}
		}
		finished := w.checkpoint.Finished
		w.mu.Unlock()
		if finished {
			continue
		}
		for _, r := range w.liveRuns() {
			pod.Containers = append(pod.Containers, r.Container)
			pod.Resources[r.Spec.Name] = r.resources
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
	for _, w := range s.allWorkers() {
		w.mu.Lock()
		for name, h := range w.checkpoint.Containers {
			for _, r := range []*containerRun{h.Previous, h.Current} {
				if r.ended() {
					logs = append(logs, DeadLog{
						Pod: w.checkpoint.Pod, Container: name, Attempt: r.Attempt,
						Path: s.logPath(w.checkpoint.Pod, name, r.Attempt), PodFinished: w.checkpoint.Finished,
					})
				}
			}
		}
		w.mu.Unlock()
	}
	return logs
}

// LogID is the container ID in the name of the link to a run's log.
func LogID(pod types.UID, container string, attempt int32) string {
	return newContainerID(runID(pod, container, attempt))
}

// Kill ends a run as the kernel would for want of memory: with no hook and no grace
// period. The restart policy says what follows.
func (s *Supervisor) Kill(ctx context.Context, c Container) error {
	return s.runtime.Signal(ctx, c.ID, syscall.SIGKILL)
}

// Eviction says why a pod has to go.
type Eviction struct {
	Message string
	// OwnLimit says that the pod went past a limit of its own, which is no disruption.
	OwnLimit bool
	Signal   EvictionSignal
}

// EvictionSignal says in metrics what was short, or which limit was passed.
type EvictionSignal string

// All but SignalTmpfs are the kubelet's.
const (
	SignalMemory         EvictionSignal = "memory.available"
	SignalDisk           EvictionSignal = "nodefs.available"
	SignalInodes         EvictionSignal = "nodefs.inodesFree"
	SignalTmpfs          EvictionSignal = "tmpfs.available"
	SignalEmptyDirLimit  EvictionSignal = "emptydirfs.limit"
	SignalPodLimit       EvictionSignal = "ephemeralpodfs.limit"
	SignalContainerLimit EvictionSignal = "ephemeralcontainerfs.limit"
)

// Evict ends a pod with no grace period, and fails it. One that is terminating anyway
// only loses the rest of its grace period.
func (s *Supervisor) Evict(uid types.UID, why Eviction) {
	w := s.worker(uid)
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.checkpoint.terminating() {
		w.checkpoint.Failure = &podFailure{Reason: provider.ReasonEvicted, Message: why.Message, OwnLimit: why.OwnLimit}
		w.log.Warn("evicting the pod", "message", why.Message)
		w.warning("", provider.ReasonEvicted, why.Message)
		countEvictions(s.lifetime, why.Signal, 1)
	}
	beginTermination{w.checkpoint.now()}.apply(w)
	w.stepNow()
}
