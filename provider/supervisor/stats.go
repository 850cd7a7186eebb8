package supervisor

import (
	"context"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
)

// liveRun is a running container, copied out from under its pod's lock.
type liveRun struct {
	Container
	startedAt time.Time
	age       time.Duration
	logPath   string
	resources v1.ResourceRequirements
}

func (p *pod) liveRuns() []liveRun {
	p.mu.Lock()
	defer p.mu.Unlock()
	var runs []liveRun
	for _, m := range Members(p.Pod) {
		if current := p.current(m.Name); current.alive() {
			runs = append(runs, liveRun{
				Container: p.container(m, current), startedAt: current.StartedAt, age: p.age(current),
				logPath: p.logPath(p.Pod, m.Name, current.Attempt), resources: current.Resources,
			})
		}
	}
	return runs
}

// countCPU takes in the readings of the pod's runs, and returns all that the pod has used.
// No counter falls: a reading below an earlier one is raised to it, as when a process
// has ended unreaped, and the pod keeps the time of its ended runs.
func (p *pod) countCPU(usage map[string]Usage) uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	total := p.EndedCPU
	for name, h := range p.Containers {
		if !h.Current.alive() {
			continue
		}
		id := runID(p.Pod.UID, name, h.Current.Attempt)
		if used, measured := usage[id]; measured {
			if used.CPUNanoseconds > h.Current.CPU {
				h.Current.CPU, p.lagging = used.CPUNanoseconds, true
				if used.CPUVolatile {
					p.requestStep() // which saves it, for an agent that follows a crash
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
	pods := map[*pod][]liveRun{}
	var containers []Container
	for _, p := range s.all() {
		pods[p] = p.liveRuns()
		for _, r := range pods[p] {
			containers = append(containers, r.Container)
		}
	}

	s.meter.Lock()
	defer s.meter.Unlock()
	usage, err := s.runtime.Usage(ctx, containers)
	if err != nil {
		return nil, err
	}
	node, err := hostinfo.Stats(ctx, s.stateDir)
	if err != nil {
		return nil, err
	}
	s.meter.begin(time.Now())
	node.CPU = s.meter.cpu("", uptime(), *node.CPU.UsageCoreNanoSeconds)
	summary := &stats.Summary{Node: node}
	for p, runs := range pods {
		cpu := p.countCPU(usage)
		if pod, running := s.podStats(runs, usage); running {
			pod.CPU.UsageCoreNanoSeconds = &cpu
			summary.Pods = append(summary.Pods, pod)
		}
	}
	return summary, nil
}

func (s *Supervisor) podStats(runs []liveRun, usage map[string]Usage) (stats.PodStats, bool) {
	var pod stats.PodStats
	var total Usage
	var nanoCores uint64
	now := metav1.NewTime(s.meter.now)
	for _, r := range runs {
		used, running := usage[r.ID]
		if !running {
			continue
		}
		container := stats.ContainerStats{
			Name:      r.Spec.Name,
			StartTime: metav1.NewTime(r.startedAt),
			CPU:       s.meter.cpu(r.ID, r.age, used.CPUNanoseconds),
			Memory:    memoryStats(now, used),
		}
		if limit := uint64(r.resources.Limits.Memory().Value()); limit > 0 {
			container.Memory.AvailableBytes = new(limit - min(limit, used.WorkingSetBytes))
		}
		if size, err := crilog.Size(r.logPath); err == nil {
			container.Logs = &stats.FsStats{Time: now, UsedBytes: new(uint64(size))}
		}
		pod.PodRef = stats.PodReference{Namespace: r.Pod.Namespace, Name: r.Pod.Name, UID: string(r.Pod.UID)}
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

// shortestWindow keeps two readers in quick succession from turning the clock
// ticks in which CPU time is counted into a wild rate.
const shortestWindow = time.Second

// meter turns CPU counters into rates since the reading before. It measures only
// when asked, so an idle node pays nothing for it.
type meter struct {
	sync.Mutex
	now         time.Time
	last, taken map[string]reading
}

type reading struct {
	// since and base are the start of the window that the next rate covers.
	since              time.Time
	base, total, cores uint64
}

// begin starts a round of readings, and forgets what the last round did not read.
func (m *meter) begin(now time.Time) {
	m.now, m.last, m.taken = now, m.taken, map[string]reading{}
}

func (m *meter) cpu(id string, age time.Duration, nanoseconds uint64) *stats.CPUStats {
	r, known := m.last[id]
	if !known {
		r.since = m.now.Add(-age)
	}
	r.total = max(r.total, nanoseconds)
	if window := m.now.Sub(r.since); !known || window >= shortestWindow {
		r.cores = uint64(float64(r.total-r.base) / max(window, shortestWindow).Seconds())
		r.since, r.base = m.now, r.total
	}
	m.taken[id] = r
	return &stats.CPUStats{Time: metav1.NewTime(m.now), UsageNanoCores: &r.cores, UsageCoreNanoSeconds: &r.total}
}
