//go:build linux

package evict

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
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
	return []types.UID{m.evict(victim.Pod, supervisor.Eviction{Message: message})}
}

func (m *Manager) enforceLimits(ctx context.Context, pods []supervisor.ActivePod) (victims []types.UID) {
	for _, p := range pods {
		if message := storage.OverLimit(ctx, p, m.options.Folders); message != "" {
			victims = append(victims, m.evict(p.Pod, supervisor.Eviction{Message: message, OwnLimit: true}))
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
