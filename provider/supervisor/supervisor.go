// Package supervisor gives pods the kubelet's behaviour on top of a Runtime: init
// containers and sidecars, restarts, probes, hooks and graceful ends.
//
// Its core is plan, a pure function of a record kept on disk. Slow work runs as
// jobs whose results change the record. The keeper holds the processes.
package supervisor

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/lru"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// Options are the operator's settings.
type Options struct {
	Logs crilog.Limits
	// MaxBackOff caps CrashLoopBackOff.
	MaxBackOff time.Duration
	// ExternalKeeper says that something else, such as systemd, starts the keeper.
	ExternalKeeper bool
}

// Supervisor is a provider.Provider that also serves logs, streams and stats, and can suspend.
type Supervisor struct {
	runtime  Runtime
	options  Options
	observer provider.Observer
	log      *slog.Logger
	keeper   *keeper.Client
	store    store
	stateDir string
	nodeIPs  []string
	bootID   string
	meter    meter
	// proven holds the templates of which a container has lasted here.
	proven *lru.Cache

	podCIDRs     func() []string
	lastPodCIDRs atomic.Pointer[[]string]

	followers crilog.Followers
	gates     gates

	suspended atomic.Bool
	// stepped tells Suspend that some pod has moved on.
	stepped chan struct{}

	// life ends when Run does, and with it every job and probe.
	life context.Context
	end  context.CancelFunc

	// podsMu is taken after a pod's lock, never before.
	podsMu sync.Mutex
	pods   map[types.UID]*pod
	// strays have no record; removing have nothing left but runs that the keeper is to forget.
	strays, removing sets.Set[types.UID]
	inFlight         sync.WaitGroup
}

// Open reads the records of the pods that an earlier agent ran.
func Open(ctx context.Context, host provider.Host, runtime Runtime, options Options) (*Supervisor, error) {
	s := &Supervisor{
		runtime:  runtime,
		options:  options,
		observer: host.Observer,
		log:      host.Log,
		store:    newStore(host.StateDir),
		stateDir: host.StateDir,
		gates:    newGates(),
		stepped:  make(chan struct{}, 1),
		nodeIPs:  host.NodeIPs(),
		pods:     map[types.UID]*pod{},
		removing: sets.New[types.UID](),
		proven:   lru.New(provenTemplates),
		podCIDRs: host.PodCIDRs,
	}
	records, damaged, err := s.store.load(s.log)
	if err != nil {
		return nil, err
	}
	if s.bootID, err = proc.BootID(); err != nil {
		return nil, err
	}
	if s.keeper, err = keeper.Open(keeper.Config{
		StateDir: host.StateDir, Log: host.Log, Changed: s.runChanged, External: options.ExternalKeeper,
	}); err != nil {
		return nil, err
	}
	s.life, s.end = context.WithCancel(context.WithoutCancel(ctx))
	for _, r := range records {
		p := s.newPod(r)
		if r.Epoch.IsZero() || r.Sandbox.BootID != s.bootID {
			r.setClock()
			p.lagging = true
		}
		// Each of the pod's syncs tries again, and reports the error.
		if err := p.observe(); err != nil {
			p.log.Error("cannot read the state of the pod's containers", "error", err)
		}
		p.noticeLostSandbox()
		if p.Sandbox.OnHost {
			p.Sandbox.IPs = s.nodeIPs // they may have changed while no agent ran
		}
		s.pods[r.Pod.UID] = p
	}
	if s.strays, err = s.findStrays(); err != nil {
		return nil, err
	}
	s.strays.Insert(damaged...)
	return s, nil
}

func (s *Supervisor) runChanged(id string) {
	if id == "" {
		s.observer.NodeChanged()
		for _, p := range s.all() {
			p.changes.addAll()
		}
		s.wakeAll()
		return
	}
	uid, container, _ := parseRunID(id)
	if p := s.find(uid); p != nil {
		p.changes.add(container)
		p.requestStep()
	} else {
		s.observer.PodChanged(uid)
	}
}

func (s *Supervisor) wakeAll() {
	for _, uid := range s.uids() {
		s.observer.PodChanged(uid)
	}
}

// Run keeps a keeper alive until ctx ends.
func (s *Supervisor) Run(ctx context.Context) error {
	err := s.keeper.Run(ctx)
	s.podsMu.Lock()
	s.end()
	s.podsMu.Unlock()
	s.inFlight.Wait()
	for _, p := range s.all() {
		p.mu.Lock()
		p.wakeAt(time.Time{})
		if err := p.save(); err != nil {
			p.log.Error("the pod's record is out of date on disk", "error", err)
		}
		p.mu.Unlock()
	}
	return err
}

// background runs f in a goroutine that Run waits for, unless Run has ended.
func (s *Supervisor) background(f func()) {
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	if s.life.Err() == nil {
		s.inFlight.Go(f)
	}
}

func (s *Supervisor) find(uid types.UID) *pod {
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	return s.pods[uid]
}

func (s *Supervisor) all() []*pod {
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	return slices.Collect(maps.Values(s.pods))
}

func (s *Supervisor) uids() []types.UID {
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	return slices.AppendSeq(s.strays.UnsortedList(), maps.Keys(s.pods))
}

func (s *Supervisor) isStray(uid types.UID) bool {
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	return s.strays.Has(uid)
}
