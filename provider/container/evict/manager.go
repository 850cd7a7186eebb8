//go:build linux

package evict

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"os"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/storage"
)

const (
	// checkPeriod is a timer because the kernel has no event for a disk filling up.
	checkPeriod = 10 * time.Second
	// An evicted pod has podEndTimeout to end and free its resources, before the next is evicted.
	podEndTimeout    = 30 * time.Second
	podEndPollPeriod = time.Second
)

// Options connect a Manager to the node. All but Thresholds are required.
type Options struct {
	Thresholds Thresholds
	// Measure returns what it could measure even with an error. See MeasureHost.
	Measure func() (Supplies, error)
	Pods    Pods
	Meter   Meter
	Folders Folders
	// Collect removes unused images until it has freed the bytes or none is left.
	Collect func(ctx context.Context, bytes int64) (freed int64, err error)
	// Pulling returns what the pulls in flight have taken of the disk.
	Pulling   func() (bytes, inodes int64)
	RemoveLog func(supervisor.DeadLog) error
	// Changed is called when Pressure has a new answer.
	Changed func()
	Log     *slog.Logger
}

// Pods is the supervisor.
type Pods interface {
	Active() []supervisor.ActivePod
	DeadLogs() []supervisor.DeadLog
	Evict(uid types.UID, why supervisor.Eviction)
}

// Meter reads the pods' cgroups. What it cannot measure counts as using nothing.
type Meter interface {
	Usage(pod *v1.Pod, id string) (supervisor.Usage, error)
	PodWorkingSet(pod *v1.Pod) (int64, error)
	PIDs(pod *v1.Pod, id string) ([]string, error)
}

// Manager watches the node's memory and disk, and the pods' storage.
type Manager struct {
	options Options

	// These belong to Run.
	evicted     map[types.UID]bool
	collectedAt time.Time
	lastFailure string

	mu sync.Mutex
	// lastCrossed holds, for each raised condition, when its threshold was last seen crossed.
	lastCrossed map[v1.NodeConditionType]time.Time
}

// New returns a Manager that does nothing until it is run.
func New(options Options) *Manager {
	options.Folders.cache = &storage.Cache{}
	return &Manager{options: options, lastCrossed: map[v1.NodeConditionType]time.Time{}}
}

// Run checks the node until ctx ends. It logs failures and carries on.
func (m *Manager) Run(ctx context.Context) error {
	for ctx.Err() == nil {
		if victims := m.check(ctx); len(victims) > 0 {
			m.waitForPodsToEnd(ctx, victims)
			continue
		}
		select {
		case <-ctx.Done():
		case <-time.After(checkPeriod):
		}
	}
	return nil
}

// check returns the pods that it evicted.
func (m *Manager) check(ctx context.Context) []types.UID {
	supplies, shortages := m.measure()
	pods := m.evictable()
	// A shortage of memory is urgent, so it comes before the slow walks of folders.
	if len(pods) > 0 && len(shortages) > 0 && shortages[0].resource == v1.ResourceMemory {
		return m.evictFor(ctx, shortages[0], pods)
	}
	if victims := m.enforceLimits(ctx, pods); len(victims) > 0 {
		return victims
	}
	m.collectImages(ctx, supplies.Disk, shortages)
	if len(shortages) == 0 {
		return nil
	}
	if len(m.diskShortages()) > 0 {
		m.removeDeadLogs(ctx)
	}
	for _, s := range m.diskShortages() {
		if victims := m.evictFor(ctx, s, m.evictable()); len(victims) > 0 {
			return victims
		}
	}
	return nil
}

// diskShortages leaves out those that pulls in flight cause. Such a pull fails, or else is a critical pod's.
func (m *Manager) diskShortages() []shortage {
	bytes, inodes := m.options.Pulling()
	_, shortages := m.measure()
	return slices.DeleteFunc(shortages, func(s shortage) bool {
		switch s.resource {
		case v1.ResourceEphemeralStorage:
			return s.available+bytes >= s.threshold
		case resourceInodes:
			return s.available+inodes >= s.threshold
		default:
			return true
		}
	})
}

// measure also brings the Node's conditions up to date.
func (m *Manager) measure() (Supplies, []shortage) {
	supplies, err := m.options.Measure()
	if err == nil {
		m.lastFailure = ""
	} else if err.Error() != m.lastFailure {
		m.lastFailure = err.Error()
		m.options.Log.Warn("cannot measure all of the node's resources", "error", err)
	}
	shortages := m.options.Thresholds.shortages(supplies)
	if m.updateConditions(shortages) {
		m.options.Changed()
	}
	return supplies, shortages
}

// evictable leaves out system-critical pods, and evicted ones that have yet to end.
// A pod in its grace period still holds resources, so it stays in.
func (m *Manager) evictable() []supervisor.ActivePod {
	var pods []supervisor.ActivePod
	stillActive := map[types.UID]bool{}
	for _, p := range m.options.Pods.Active() {
		if m.evicted[p.Pod.UID] {
			stillActive[p.Pod.UID] = true
		} else if !podspec.IsCritical(p.Pod) {
			pods = append(pods, p)
		}
	}
	m.evicted = stillActive
	return pods
}

func (m *Manager) evictFor(ctx context.Context, s shortage, pods []supervisor.ActivePod) []types.UID {
	victim, found := m.options.chooseVictim(ctx, pods, s.resource)
	if !found {
		return nil
	}
	message := m.options.evictionMessage(ctx, s, victim)
	// A walk that was cut short ranks the pods wrongly.
	if ctx.Err() != nil {
		return nil
	}
	// A walk takes long enough for a shortage to end by itself.
	if s.resource != v1.ResourceMemory && !slices.ContainsFunc(m.diskShortages(), func(now shortage) bool { return now.resource == s.resource }) {
		return nil
	}
	return []types.UID{m.evict(victim.Pod, supervisor.Eviction{Message: message, Signal: s.signal()})}
}

func (m *Manager) enforceLimits(ctx context.Context, pods []supervisor.ActivePod) (victims []types.UID) {
	for _, p := range pods {
		if why, over := storage.OverLimit(ctx, p, m.options.Folders); over {
			victims = append(victims, m.evict(p.Pod, why))
		}
	}
	return victims
}

func (m *Manager) evict(pod *v1.Pod, why supervisor.Eviction) types.UID {
	m.evicted[pod.UID] = true
	m.options.Pods.Evict(pod.UID, why)
	return pod.UID
}

func (m *Manager) waitForPodsToEnd(ctx context.Context, victims []types.UID) {
	isVictim := func(p supervisor.ActivePod) bool { return slices.Contains(victims, p.Pod.UID) }
	gone := func(context.Context) (bool, error) {
		return !slices.ContainsFunc(m.options.Pods.Active(), isVictim), nil
	}
	if wait.PollUntilContextTimeout(ctx, podEndPollPeriod, podEndTimeout, false, gone) != nil && ctx.Err() == nil {
		m.options.Log.Warn("evicted pods are slow to end", "uids", victims)
	}
}

// shortage is a resource that is below its threshold.
type shortage struct {
	resource             v1.ResourceName
	threshold, available int64
}

// shortages lists the thresholds that are crossed, the most urgent first.
func (t Thresholds) shortages(s Supplies) []shortage {
	var found []shortage
	check := func(name v1.ResourceName, supply Supply, threshold int64) {
		if supply.Capacity > 0 && supply.Available < threshold {
			found = append(found, shortage{resource: name, threshold: threshold, available: supply.Available})
		}
	}
	check(v1.ResourceMemory, s.Memory, int64(t.MemoryBytes))
	check(v1.ResourceEphemeralStorage, s.Disk, t.Disk(s.Disk.Capacity))
	check(resourceInodes, s.Inodes, t.Inodes(s.Inodes.Capacity))
	return found
}

func (s shortage) condition() v1.NodeConditionType {
	if s.resource == v1.ResourceMemory {
		return v1.NodeMemoryPressure
	}
	return v1.NodeDiskPressure
}

func (s shortage) signal() supervisor.EvictionSignal {
	switch s.resource {
	case v1.ResourceMemory:
		return supervisor.SignalMemory
	case resourceInodes:
		return supervisor.SignalInodes
	default:
		return supervisor.SignalDisk
	}
}

// Pressure returns the Node conditions that are raised, and nil for the others.
func (m *Manager) Pressure() (memory, disk *provider.Problem) {
	m.mu.Lock()
	defer m.mu.Unlock()
	problem := func(condition v1.NodeConditionType, reason, message string) *provider.Problem {
		if _, raised := m.lastCrossed[condition]; !raised {
			return nil
		}
		return &provider.Problem{Reason: reason, Message: message}
	}
	return problem(v1.NodeMemoryPressure, "KubeletHasInsufficientMemory", "kubelet has insufficient memory available"),
		problem(v1.NodeDiskPressure, "KubeletHasDiskPressure", "kubelet has disk pressure")
}

// updateConditions reports whether any was raised or lowered.
func (m *Manager) updateConditions(shortages []shortage) (changed bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	for _, s := range shortages {
		if _, raised := m.lastCrossed[s.condition()]; !raised {
			m.options.Log.Warn("the node is under pressure", "resource", s.resource, "available", s.available, "threshold", s.threshold)
			changed = true
		}
		m.lastCrossed[s.condition()] = now
	}
	for condition, last := range m.lastCrossed {
		if now.Sub(last) > m.options.Thresholds.Transition {
			m.options.Log.Info("the pressure on the node has gone", "condition", condition)
			delete(m.lastCrossed, condition)
			changed = true
		}
	}
	return changed
}

const (
	// collectPeriod spaces out the collection of images while there is no pressure yet.
	collectPeriod = 5 * time.Minute
	// smallLog is the size below which a pod that still runs keeps the log of an ended
	// run. It frees next to nothing, and may be all that says why a container crashes.
	smallLog = 64 << 10
)

// collectImages starts at one and a half times the threshold and aims for twice
// it: at the default, from 85% full down to 80%.
func (m *Manager) collectImages(ctx context.Context, disk Supply, shortages []shortage) {
	short := func(name v1.ResourceName) bool {
		return slices.ContainsFunc(shortages, func(s shortage) bool { return s.resource == name })
	}
	threshold := m.options.Thresholds.Disk(disk.Capacity)
	near := disk.Capacity > 0 && disk.Available < threshold+threshold/2
	wanted := 2*threshold - disk.Available
	switch {
	case short(resourceInodes):
		// An image's size says nothing of how many files it has.
		wanted = math.MaxInt64
	case short(v1.ResourceEphemeralStorage), near && time.Since(m.collectedAt) >= collectPeriod:
	default:
		return
	}
	m.collectedAt = time.Now()
	freed, err := m.options.Collect(ctx, wanted)
	if err != nil && ctx.Err() == nil {
		m.options.Log.Warn("cannot remove unused images", "error", err)
	}
	if freed > 0 {
		m.options.Log.Info("removed unused images to make room", "bytes", freed)
	}
}

// removeDeadLogs removes the largest first, and no more than it must: unlike an
// image, a log cannot be fetched again.
func (m *Manager) removeDeadLogs(ctx context.Context) {
	type sizedLog struct {
		supervisor.DeadLog
		bytes int64
	}
	var logs []sizedLog
	for _, log := range m.options.Pods.DeadLogs() {
		if _, err := os.Lstat(log.Path); err != nil || !sameDisk(log.Path, m.options.Folders.Disk) {
			continue
		}
		if bytes, _ := crilog.Size(log.Path); log.PodFinished || bytes >= smallLog {
			logs = append(logs, sizedLog{log, bytes})
		}
	}
	slices.SortFunc(logs, func(a, b sizedLog) int { return cmp.Compare(b.bytes, a.bytes) })
	for _, log := range logs {
		if ctx.Err() != nil || len(m.diskShortages()) == 0 {
			return
		}
		if err := m.options.RemoveLog(log.DeadLog); err != nil {
			m.options.Log.Warn("cannot remove the log of an ended container", "path", log.Path, "error", err)
		} else {
			m.options.Log.Info("removed the log of an ended container to make room", "path", log.Path, "bytes", log.bytes)
		}
	}
}
