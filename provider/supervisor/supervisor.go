package supervisor

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/lru"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// Config sets up a Supervisor. Only Name and Runtime are required.
type Config struct {
	// Name is the scheme of container IDs, as in name://1f0c.
	Name    string
	Runtime Runtime
	// Options default to the kubelet's: five log files of 10 MiB, and a back-off of up to five minutes.
	Options Options

	// OnStatus receives each new status of a pod. The calls for one pod come in order
	// and never overlap. The pod takes no step during a call, so OnStatus must not
	// call Sync or Stop. It must not modify its arguments.
	OnStatus func(pod *v1.Pod, status provider.Status)
	// OnEvent receives the pods' events, as the host's Observer does. It must not block.
	OnEvent func(provider.Event)
}

// Supervisor runs pods on a Runtime. It is a provider.Provider that also serves logs,
// streams and stats, and can suspend its pods.
type Supervisor struct {
	config   Config
	runtime  *fullRuntime
	observer provider.Observer
	log      *slog.Logger
	store    checkpointStore
	stateDir string
	nodeIPs  func() []string
	bootID   string
	// hostOffline is Host.Offline, which may be nil.
	hostOffline func() bool

	cpuMeter  cpuMeter
	followers crilog.Followers
	limiters  limiters
	// provenTemplates holds the templates of which a container has lasted on this node.
	provenTemplates *lru.Cache

	suspended atomic.Bool
	// stepped tells Suspend that some pod has taken a step.
	stepped chan struct{}

	// started is closed when Run is called. No operation or probe begins before that.
	started chan struct{}
	// lifetime ends when Run does, and with it every step, operation and probe.
	lifetime context.Context
	cancel   context.CancelFunc

	// mu guards the fields below. It is taken after a worker's lock, never before.
	mu      sync.Mutex
	workers map[types.UID]*podWorker
	// orphans are pods that have containers or a sandbox, but no checkpoint.
	orphans sets.Set[types.UID]
	// removing are pods of which only runs are left that the runtime is to forget. Each channel is closed once it has.
	removing   map[types.UID]chan struct{}
	goroutines sync.WaitGroup
}

// Open finds the pods that an earlier Supervisor ran. It starts nothing: Run does.
//
// Of the host, it requires only StateDir, where it keeps its checkpoints. NodeIPs gives the
// addresses of pods on the host's network, and defaults to 127.0.0.1. Log and Observer may be nil.
func Open(ctx context.Context, host provider.Host, config Config) (*Supervisor, error) {
	if config.Name == "" || config.Runtime == nil || host.StateDir == "" {
		return nil, errors.New("a supervisor needs a name, a runtime and a state directory")
	}
	if host.NodeIPs == nil {
		host.NodeIPs = func() []string { return []string{"127.0.0.1"} }
	}
	config.Options = config.Options.withDefaults()
	bootID, err := proc.BootID()
	if err != nil {
		return nil, err
	}
	s := &Supervisor{
		config:          config,
		runtime:         withDefaults(config, host),
		observer:        cmp.Or[provider.Observer](host.Observer, noObserver{}),
		log:             cmp.Or(host.Log, slog.New(slog.DiscardHandler)),
		store:           newCheckpointStore(host.StateDir),
		stateDir:        host.StateDir,
		nodeIPs:         host.NodeIPs,
		bootID:          bootID,
		hostOffline:     host.Offline,
		limiters:        newLimiters(),
		provenTemplates: lru.New(maxProvenTemplates),
		stepped:         make(chan struct{}, 1),
		started:         make(chan struct{}),
		workers:         map[types.UID]*podWorker{},
		removing:        map[types.UID]chan struct{}{},
	}
	s.lifetime, s.cancel = context.WithCancel(context.WithoutCancel(ctx))

	checkpoints, damaged, err := s.store.load(s.log)
	if err != nil {
		return nil, err
	}
	var restoring sync.WaitGroup
	for _, checkpoint := range checkpoints {
		w := s.newWorker(checkpoint)
		s.workers[w.uid] = w
		restoring.Go(w.restore)
	}
	restoring.Wait()
	if s.orphans, err = s.findOrphans(); err != nil {
		return nil, err
	}
	s.orphans.Insert(damaged...)
	return s, nil
}

// Run supervises the pods until ctx ends or the runtime's Watch fails. Its return stops
// no container. Call it once.
func (s *Supervisor) Run(ctx context.Context) error {
	unpublish, err := s.publishMetrics(ctx)
	if err != nil {
		return err
	}
	defer unpublish()
	close(s.started)
	for _, w := range s.allWorkers() {
		w.stepNow()
	}
	err = s.runtime.Watch(ctx, s.containerChanged)

	s.mu.Lock()
	s.cancel()
	s.mu.Unlock()
	s.goroutines.Wait()
	for _, w := range s.allWorkers() {
		w.close()
	}
	return err
}

func (s *Supervisor) isStarted() bool {
	select {
	case <-s.started:
		return true
	default:
		return false
	}
}

// containerChanged is the callback of Runtime.Watch.
func (s *Supervisor) containerChanged(id string) {
	if id == "" {
		s.observer.NodeChanged()
		for _, w := range s.allWorkers() {
			w.changes.add(allContainers)
			w.requestStep()
		}
		return
	}
	uid, container, _ := parseRunID(id)
	if w := s.worker(uid); w != nil {
		w.changes.add(container)
		w.requestStep()
	}
}

// background calls f in a goroutine that Run waits for, unless Run has ended.
func (s *Supervisor) background(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lifetime.Err() == nil {
		s.goroutines.Go(f)
	}
}

// worker is nil for a pod that has no checkpoint.
func (s *Supervisor) worker(uid types.UID) *podWorker {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.workers[uid]
}

func (s *Supervisor) allWorkers() []*podWorker {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.workers))
}

func (s *Supervisor) recordEvent(event provider.Event) {
	s.observer.Event(event)
	if s.config.OnEvent != nil {
		s.config.OnEvent(event)
	}
}

// noObserver stands in for the agent where there is none.
type noObserver struct{}

func (noObserver) PodChanged(types.UID) {}
func (noObserver) NodeChanged()         {}
func (noObserver) Event(provider.Event) {}
