package supervisor

import (
	"context"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
)

// liveRun is a running container, copied out from under its worker's lock.
type liveRun struct {
	Container
	startedAt time.Time
	age       time.Duration
	logPath   string
	resources v1.ResourceRequirements
}

func (w *podWorker) liveRuns() []liveRun {
	w.mu.Lock()
	defer w.mu.Unlock()
	var runs []liveRun
	for _, ctr := range PodContainers(w.checkpoint.Pod) {
		if current := w.checkpoint.current(ctr.Name); current.alive() {
			runs = append(runs, liveRun{
				Container: w.container(ctr, current), startedAt: current.StartedAt, age: w.checkpoint.age(current),
				logPath: w.supervisor.logPath(w.checkpoint.Pod, ctr.Name, current.Attempt), resources: current.Resources,
			})
		}
	}
	return runs
}

// countCPU takes in the readings of the pod's runs, and returns all that the pod has used.
// No counter falls: a reading below an earlier one is raised to it, as when a process
// has ended unreaped, and the pod keeps the time of its ended runs.
func (w *podWorker) countCPU(usage map[string]Usage) uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	total := w.checkpoint.EndedCPU
	for name, h := range w.checkpoint.Containers {
		if !h.Current.alive() {
			continue
		}
		id := runID(w.checkpoint.Pod.UID, name, h.Current.Attempt)
		if used, measured := usage[id]; measured {
			if used.CPUNanoseconds > h.Current.CPU {
				h.Current.CPU = used.CPUNanoseconds
				w.dirty = true
				if used.CPUVolatile {
					// The step saves the reading, which an agent that follows a crash could not take again.
					w.requestStep()
				}
			}
			used.CPUNanoseconds = h.Current.CPU
			usage[id] = used
		}
		total += h.Current.CPU
	}
	return total
}

// Stats implements provider.StatsReader.
func (s *Supervisor) Stats(ctx context.Context) (*stats.Summary, error) {
	pods := map[*podWorker][]liveRun{}
	var containers []Container
	for _, w := range s.allWorkers() {
		pods[w] = w.liveRuns()
		for _, r := range pods[w] {
			containers = append(containers, r.Container)
		}
	}

	s.cpuMeter.Lock()
	defer s.cpuMeter.Unlock()
	usage, err := s.runtime.Usage(ctx, containers)
	if err != nil {
		return nil, err
	}
	node, err := hostinfo.Stats(ctx, s.stateDir)
	if err != nil {
		return nil, err
	}
	s.cpuMeter.begin(time.Now())
	node.CPU = s.cpuMeter.cpu("", uptime(), *node.CPU.UsageCoreNanoSeconds)
	summary := &stats.Summary{Node: node}
	for w, runs := range pods {
		cpu := w.countCPU(usage)
		if pod, running := s.podStats(runs, usage); running {
			pod.CPU.UsageCoreNanoSeconds = &cpu
			summary.Pods = append(summary.Pods, pod)
		}
	}
	return summary, nil
}

// StorageStats implements provider.StorageStatsReader, for logs.
func (s *Supervisor) StorageStats(context.Context) (stored provider.StorageStats) {
	for _, w := range s.allWorkers() {
		for _, r := range w.liveRuns() {
			if size, err := crilog.Size(r.logPath); err == nil {
				stored.Logs = append(stored.Logs, provider.LogStats{Pod: referenceTo(r.Pod), Container: r.Spec.Name, UsedBytes: uint64(size)})
			}
		}
	}
	return stored
}

func referenceTo(pod *v1.Pod) stats.PodReference {
	return stats.PodReference{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}
}

func (s *Supervisor) podStats(runs []liveRun, usage map[string]Usage) (stats.PodStats, bool) {
	var pod stats.PodStats
	var total Usage
	var nanoCores uint64
	now := metav1.NewTime(s.cpuMeter.now)
	for _, r := range runs {
		used, running := usage[r.ID]
		if !running {
			continue
		}
		container := stats.ContainerStats{
			Name:      r.Spec.Name,
			StartTime: metav1.NewTime(r.startedAt),
			CPU:       s.cpuMeter.cpu(r.ID, r.age, used.CPUNanoseconds),
			Memory:    memoryStats(now, used),
		}
		if limit := uint64(r.resources.Limits.Memory().Value()); limit > 0 {
			container.Memory.AvailableBytes = new(limit - min(limit, used.WorkingSetBytes))
		}
		if size, err := crilog.Size(r.logPath); err == nil {
			container.Logs = &stats.FsStats{Time: now, UsedBytes: new(uint64(size))}
		}
		pod.PodRef = referenceTo(r.Pod)
		if r.Pod.Status.StartTime != nil {
			pod.StartTime = *r.Pod.Status.StartTime
		} else if pod.StartTime.IsZero() {
			pod.StartTime = container.StartTime
		}
		pod.Containers = append(pod.Containers, container)
		nanoCores += *container.CPU.UsageNanoCores
		total.MemoryBytes += used.MemoryBytes
		total.WorkingSetBytes += used.WorkingSetBytes
		total.RSSBytes += used.RSSBytes
		total.Processes += used.Processes
	}
	pod.CPU = &stats.CPUStats{Time: now, UsageNanoCores: &nanoCores}
	pod.Memory = memoryStats(now, total)
	pod.ProcessStats = &stats.ProcessStats{ProcessCount: &total.Processes}
	return pod, len(pod.Containers) > 0
}

func memoryStats(now metav1.Time, used Usage) *stats.MemoryStats {
	return &stats.MemoryStats{
		Time: now, UsageBytes: &used.MemoryBytes, WorkingSetBytes: &used.WorkingSetBytes, RSSBytes: &used.RSSBytes,
	}
}

// minRateWindow keeps two readers in quick succession from turning the clock
// ticks in which CPU time is counted into a wild rate.
const minRateWindow = time.Second

// cpuMeter turns CPU counters into rates since the reading before. It measures only
// when asked, so an idle node pays nothing for it.
type cpuMeter struct {
	sync.Mutex
	now         time.Time
	last, taken map[string]cpuReading
}

type cpuReading struct {
	// since and base are the start of the window that the next rate covers.
	since time.Time
	base  uint64
	// total is the highest counter so far, and nanoCores the last rate.
	total, nanoCores uint64
}

// begin starts a round of readings, and forgets what the last round did not read.
func (m *cpuMeter) begin(now time.Time) {
	m.now = now
	m.last = m.taken
	m.taken = map[string]cpuReading{}
}

func (m *cpuMeter) cpu(id string, age time.Duration, nanoseconds uint64) *stats.CPUStats {
	r, known := m.last[id]
	if !known {
		r.since = m.now.Add(-age)
	}
	r.total = max(r.total, nanoseconds)
	if window := m.now.Sub(r.since); !known || window >= minRateWindow {
		r.nanoCores = uint64(float64(r.total-r.base) / max(window, minRateWindow).Seconds())
		r.since = m.now
		r.base = r.total
	}
	m.taken[id] = r
	return &stats.CPUStats{Time: metav1.NewTime(m.now), UsageNanoCores: &r.nanoCores, UsageCoreNanoSeconds: &r.total}
}
