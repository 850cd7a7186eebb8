// Package devices is the node's side of the device-plugin API. It keeps the list of each
// plugin's devices, and which container has which of them.
//
// A pod gets its devices before its sandbox starts, and keeps them until that has been removed.
package devices

import (
	"cmp"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

// Both are the kubelet's.
const defaultGracePeriod, defaultReportPeriod = 5 * time.Minute, 10 * time.Second

// Options configure a Manager.
type Options struct {
	Plugins *plugins.Dir
	// StateDir is on disk, and RunDir on a tmpfs. Neither is made until a plugin registers.
	StateDir, RunDir string
	// GracePeriod is how long a resource keeps its capacity without its plugin. It defaults to five minutes.
	GracePeriod time.Duration
	// ReportPeriod is how often the Observer hears of a resource that keeps changing. It defaults to ten seconds.
	ReportPeriod time.Duration

	// HasSandbox reports whether anything is left of the pod's sandbox, and SandboxStarted
	// whether containers may run in it.
	HasSandbox, SandboxStarted func(types.UID) bool
	// Pods returns those that have not finished. Open does not call it.
	Pods func() []*v1.Pod

	Observer provider.Observer
	Log      *slog.Logger
}

// Manager hands out the devices of the node's plugins. It is safe for concurrent use.
type Manager struct {
	opts    Options
	store   store
	catalog catalog

	// mu is never held across a call of a plugin or a pod's write to disk.
	mu        sync.Mutex
	resources map[v1.ResourceName]*resource
	// retired are the resources whose plugin has gone for good.
	retired sets.Set[v1.ResourceName]
	pods    map[types.UID]*holder
	// lost are pods that may be using any device, as both copies of their record are damaged.
	lost sets.Set[types.UID]
	// stopped says that Run's context has ended, so no timer may start.
	stopped bool
}

// Device is one unit of a resource.
type Device struct {
	ID        string  `json:"id"`
	NUMANodes []int64 `json:"numaNodes,omitempty"`
}

// Open finds what an earlier Manager handed out.
func Open(opts Options) (*Manager, error) {
	opts.GracePeriod = cmp.Or(opts.GracePeriod, defaultGracePeriod)
	opts.ReportPeriod = cmp.Or(opts.ReportPeriod, defaultReportPeriod)
	m := &Manager{
		opts:      opts,
		store:     newStore(filepath.Join(opts.StateDir, "pods"), opts.RunDir),
		catalog:   catalog(filepath.Join(opts.StateDir, "resources")),
		resources: map[v1.ResourceName]*resource{},
		retired:   sets.New[v1.ResourceName](),
		pods:      map[types.UID]*holder{},
		lost:      sets.New[types.UID](),
	}
	for name, capacity := range m.catalog.read() {
		m.addResource(name, capacity)
	}
	uids, err := m.store.list()
	if err != nil {
		return nil, err
	}
	for _, uid := range uids {
		if err := m.restore(uid); err != nil {
			return nil, err
		}
	}
	return m, nil
}

func (m *Manager) restore(uid types.UID) error {
	if !m.opts.HasSandbox(uid) {
		return m.store.remove(uid)
	}
	assignments, found, damage := m.store.load(uid)
	if damage != nil {
		m.opts.Log.Warn("a record of a pod's devices is damaged", "uid", uid, "recovered", found, "error", damage)
	}
	switch {
	case found:
		m.pods[uid] = &holder{assignments: assignments}
	case m.opts.SandboxStarted(uid):
		m.lost.Insert(uid)
	default:
		return m.store.remove(uid)
	}
	for _, a := range assignments {
		if m.resources[a.Resource] == nil {
			m.addResource(a.Resource, 0)
		}
	}
	return nil
}

// Expect makes pods wait for the plugins of these resources, which had these capacities. It matters
// when the state directory is new and the Node is not: its pods would start before the plugins, with no devices.
func (m *Manager) Expect(capacities v1.ResourceList) {
	for name, capacity := range capacities {
		m.mu.Lock()
		unknown := m.resources[name] == nil && !m.retired.Has(name) && isExtended(name) && len(m.resources) < maxResources
		if unknown {
			m.beginGracePeriod(m.addResource(name, int(capacity.Value())))
		}
		m.mu.Unlock()
		if !unknown {
			continue
		}
		if err := errors.Join(m.catalog.add(name), m.catalog.setCapacity(name, int(capacity.Value()))); err != nil {
			m.opts.Log.Warn("cannot record a resource's capacity", "resource", name, "error", err)
		}
	}
}

// Release frees the devices of a pod of which nothing runs any more.
func (m *Manager) Release(uid types.UID) error {
	m.mu.Lock()
	held := m.pods[uid] != nil || m.lost.Has(uid)
	m.mu.Unlock()
	if !held {
		return nil
	}
	if err := m.store.remove(uid); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.pods, uid)
	m.lost.Delete(uid)
	return nil
}
