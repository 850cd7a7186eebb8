//go:build linux

package csi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// Options is what a Manager needs besides the host. Every field is required.
type Options struct {
	Dir   *plugins.Dir
	Calls *mount.Calls
	// Registered is called when a driver has, so that the pods which wait for it try again. It must not block.
	Registered func()
	// ApplyFSGroup gives the files of a volume the pod's fsGroup.
	ApplyFSGroup func(ctx context.Context, pod *v1.Pod, volume, dir string, progress func()) error
}

// timing is the same for every Manager but those of tests.
type timing struct {
	// call bounds a call of a driver, and cluster all that one mount asks of the API server.
	call, cluster time.Duration
	// firstRetry and lastRetry pace the tries to unstage.
	firstRetry, lastRetry time.Duration
	republish             time.Duration
	// statsAge is how long figures are served, and statsWait how long a scrape waits for new ones.
	statsAge, statsWait time.Duration
	// A reset waits for pods to stop, for drivers to register, and for each next volume to be undone.
	resetStop, resetRegister, resetStall time.Duration
}

// Manager keeps the node's CSI drivers and their volumes.
type Manager struct {
	host   provider.Host
	opts   Options
	store  *store
	timing timing

	// lifetime ends when Run does.
	lifetime context.Context
	stop     context.CancelFunc
	// driverCalls also ends, with errAbandoned, when a reset goes on without the drivers.
	driverCalls context.Context
	abandon     context.CancelCauseFunc
	goroutines  sync.WaitGroup

	// mu guards the fields below and what they point to. It is held for no call and no file.
	mu sync.Mutex
	// drivers has more than one of a name during a rollout, with the newest last.
	drivers map[string][]*driver
	// registered is closed, and replaced, each time that a driver registers.
	registered chan struct{}
	volumes    map[provider.CSIVolume]*volume
	// pods holds each pod's publications by their paths.
	pods map[types.UID]map[string]*publication
	// unreadable names the records of pods of which no copy is left. Any volume may be theirs.
	unreadable sets.Set[recordName]
}

// volume exists while a pod wants it, and then until it is unstaged.
type volume struct {
	id provider.CSIVolume
	// busy is held for each call that changes the volume. It is taken after a publication's.
	busy    lock
	attach  bool
	staging mountPoint
	users   sets.Set[*publication]
	// unstaging says that a goroutine is trying to.
	unstaging bool
}

// publication is one pod's use of a volume, from the first try to mount it.
type publication struct {
	volume *volume
	pod    types.UID
	path   string
	// busy is held for the whole of a mount or an unmount.
	busy   lock
	target mountPoint
	// ready says that containers may use it.
	ready bool
	// wanted ends when the pod lets go of the volume.
	wanted  context.Context
	release context.CancelFunc

	// request is nil unless the volume is being republished.
	request *Request
	usage   usage
}

// mountPoint is a path at which a driver is asked to mount. It changes only under the volume's lock.
type mountPoint struct {
	// record is nil if nothing can be mounted there.
	record *record
	// confirmed says that the driver has told this agent that it is mounted.
	confirmed bool
}

// Open finds the volumes that earlier agents left. It starts nothing, and makes nothing on a node that has none.
func Open(host provider.Host, opts Options) (*Manager, error) {
	m := &Manager{
		host: host, opts: opts, store: newStore(host, opts.Dir),
		timing: timing{
			call: 2 * time.Minute, cluster: 30 * time.Second, firstRetry: 500 * time.Millisecond, lastRetry: 30 * time.Second,
			republish: time.Minute, statsAge: time.Minute, statsWait: 250 * time.Millisecond,
			resetStop: time.Minute, resetRegister: 2 * time.Second, resetStall: 20 * time.Second,
		},
		drivers: map[string][]*driver{}, registered: make(chan struct{}),
		volumes: map[provider.CSIVolume]*volume{}, pods: map[types.UID]map[string]*publication{},
	}
	m.lifetime, m.stop = context.WithCancel(context.Background())
	m.driverCalls, m.abandon = context.WithCancelCause(m.lifetime)
	found, unreadable, err := m.store.load()
	if err != nil {
		return nil, fmt.Errorf("reading the records of CSI volumes: %w", err)
	}
	m.unreadable = unreadable
	for _, r := range found {
		if r.Pod == "" {
			m.addVolume(r).staging.record = &r
		} else {
			m.addPublication(r).target.record = &r
		}
	}
	return m, nil
}

// Run unstages the volumes that no pod uses, until ctx ends. Its return unmounts nothing.
func (m *Manager) Run(ctx context.Context) error {
	m.mu.Lock()
	for _, v := range m.volumes {
		m.retire(v)
	}
	m.mu.Unlock()
	<-ctx.Done()
	m.mu.Lock()
	m.stop()
	m.mu.Unlock()
	m.goroutines.Wait()
	return nil
}

// Storage is what the cluster must know.
func (m *Manager) Storage() *provider.NodeStorage {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.opts.Dir.Problem() != nil && len(m.volumes) == 0 {
		return nil
	}
	var storage provider.NodeStorage
	for _, name := range slices.Sorted(maps.Keys(m.drivers)) {
		storage.Drivers = append(storage.Drivers, m.newest(name).info)
	}
	for id, v := range m.volumes {
		if v.attach {
			storage.InUse = append(storage.InUse, id)
		}
	}
	slices.SortFunc(storage.InUse, func(a, b provider.CSIVolume) int { return cmp.Compare(a.UniqueName(), b.UniqueName()) })
	return &storage
}

// Pods lists those of which Unmount would find anything.
func (m *Manager) Pods() []types.UID {
	m.mu.Lock()
	defer m.mu.Unlock()
	uids := sets.KeySet(m.pods)
	for name := range m.unreadable {
		uids.Insert(name.pod())
	}
	return uids.UnsortedList()
}

// addVolume returns the record's volume, which it adds if need be. The caller holds mu.
func (m *Manager) addVolume(r record) *volume {
	v := m.volumes[r.volume()]
	if v == nil {
		v = &volume{id: r.volume(), busy: newLock(), users: sets.New[*publication]()}
		m.volumes[v.id] = v
	}
	v.attach = v.attach || r.Attach
	return v
}

// addPublication is addVolume for a pod's record.
func (m *Manager) addPublication(r record) *publication {
	v, p := m.addVolume(r), m.pods[r.Pod][r.Path]
	if p == nil {
		p = &publication{volume: v, pod: r.Pod, path: r.Path, busy: newLock()}
		p.wanted, p.release = context.WithCancel(m.lifetime)
		if m.pods[r.Pod] == nil {
			m.pods[r.Pod] = map[string]*publication{}
		}
		m.pods[r.Pod][r.Path] = p
		v.users.Insert(p)
	}
	return p
}

// locked calls f with mu held.
func (m *Manager) locked(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

// background calls f in a goroutine that Run waits for, unless Run has ended. The caller holds mu.
func (m *Manager) background(f func()) {
	if m.lifetime.Err() == nil {
		m.goroutines.Go(f)
	}
}

// detached returns when the work does or ctx ends. The work goes on, since a driver
// may go on with a call that is cancelled, and the call that undoes it must not overtake it.
func (m *Manager) detached(ctx context.Context, work func() error) error {
	result := make(chan error, 1)
	m.locked(func() { m.background(func() { result <- work() }) })
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	case <-m.lifetime.Done():
		return m.lifetime.Err()
	}
}

// lock is a mutex that a waiter can give up on.
type lock chan struct{}

func newLock() lock { return make(lock, 1) }

func (l lock) unlock() { <-l }

var errBusy = errors.New("an earlier call of the driver for this volume has not returned")

// acquire waits for as long as one call may take.
func (m *Manager) acquire(ctx context.Context, l lock) error {
	select {
	case l <- struct{}{}:
		return nil
	case <-time.After(m.timing.call):
		return errBusy
	case <-ctx.Done():
		return ctx.Err()
	}
}
