package supervisor

import (
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// MeasuredPod is a pod that has its volumes and its sandbox, whether or not a container runs.
type MeasuredPod struct {
	Pod  *v1.Pod
	Runs []MeasuredRun
	// Sandbox tells the pod's sandboxes apart. It is like a ContainerID.
	Sandbox string
	// OOMKilledRuns counts the pod's runs that have ended as OOMKilled.
	OOMKilledRuns uint64
	// countedCPU is the pod's counter in Stats, as of its runs' last readings.
	countedCPU uint64
}

// MeasuredRun is a running container.
type MeasuredRun struct {
	Container
	// Image is the one that it was started from, which the spec may no longer name.
	Image     string
	StartedAt time.Time
}

// Measured lists the pods for a runtime that has more figures than Usage holds.
func (s *Supervisor) Measured() []MeasuredPod {
	workers := s.allWorkers()
	pods := make([]MeasuredPod, 0, len(workers))
	for _, w := range workers {
		if pod, ok := w.measured(); ok {
			pods = append(pods, pod)
		}
	}
	return pods
}

func (w *podWorker) measured() (MeasuredPod, bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	c := w.checkpoint
	if !c.anyAlive() && (!c.Sandbox.Started || c.Sandbox.Stopped) {
		return MeasuredPod{}, false
	}
	// No container has an empty name.
	pod := MeasuredPod{Pod: c.Pod, Sandbox: newContainerID(runID(c.Pod.UID, "", int32(c.Sandbox.Generation))), OOMKilledRuns: c.OOMKilledRuns, countedCPU: c.EndedCPU}
	for _, ctr := range PodContainers(c.Pod) {
		if current := c.current(ctr.Name); current.alive() {
			pod.Runs = append(pod.Runs, MeasuredRun{Container: w.container(ctr, current), Image: current.Image, StartedAt: current.StartedAt})
			pod.countedCPU += current.CPU
		}
	}
	return pod, true
}

// PodSummary is a pod together with its entry in a summary.
type PodSummary struct {
	MeasuredPod
	Stats *stats.PodStats
}

// Summarized pairs the pods with their entries in a summary, for a provider.StatsCompleter. It adds
// an entry for a pod that is between runs, as its volumes may say why. Like the kubelet's it has
// CPU and memory, which readers take for granted.
func Summarized(summary *stats.Summary, pods []MeasuredPod) []PodSummary {
	index := make(map[string]int, len(pods))
	for i := range summary.Pods {
		index[summary.Pods[i].PodRef.UID] = i
	}
	for _, p := range pods {
		uid := string(p.Pod.UID)
		if _, listed := index[uid]; listed {
			continue
		}
		entry := stats.PodStats{
			PodRef: referenceTo(p.Pod), Containers: []stats.ContainerStats{},
			CPU:    &stats.CPUStats{Time: metav1.Now(), UsageNanoCores: new(uint64), UsageCoreNanoSeconds: &p.countedCPU},
			Memory: memoryStats(metav1.Now(), Usage{}), ProcessStats: &stats.ProcessStats{ProcessCount: new(uint64)},
		}
		if p.Pod.Status.StartTime != nil {
			entry.StartTime = *p.Pod.Status.StartTime
		}
		index[uid] = len(summary.Pods)
		summary.Pods = append(summary.Pods, entry)
	}
	paired := make([]PodSummary, len(pods))
	for i, p := range pods {
		paired[i] = PodSummary{MeasuredPod: p, Stats: &summary.Pods[index[string(p.Pod.UID)]]}
	}
	return paired
}

// StatsOf is nil if the summary lacks the run, which may have begun since.
func (p PodSummary) StatsOf(run MeasuredRun) *stats.ContainerStats {
	for i := range p.Stats.Containers {
		if c := &p.Stats.Containers[i]; c.Name == run.Spec.Name && c.StartTime.Time.Equal(run.StartedAt) {
			return c
		}
	}
	return nil
}
