// Package supervisor gives pods the kubelet's behaviour on top of a Runtime: init
// containers and sidecars, restarts, probes, hooks and graceful ends.
//
// Its core is plan, a pure function of a record kept on disk. Slow work runs as
// jobs whose results change the record. The keeper holds the processes.
package supervisor

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/crilog"
	"github.com/vkubelet/vkubelet/provider/keeper"
)

// Options are the operator's settings.
type Options struct {
	Logs crilog.Limits
	// MaxBackOff caps CrashLoopBackOff.
	MaxBackOff time.Duration
	// ExternalKeeper says that something else, such as systemd, starts the keeper.
	ExternalKeeper bool
}

// Supervisor is a provider.Provider with every optional interface.
type Supervisor struct {
	runtime  Runtime
	options  Options
	observer provider.Observer
	log      *slog.Logger
	keeper   *keeper.Client
	store    store
	stateDir string
	nodeIP   string
	bootID   string
	meter    meter

	followers crilog.Followers
	gates     gates

	suspended atomic.Bool
	// stepped tells Suspend that some pod has moved on.
	stepped chan struct{}

	// life ends when Run does, and with it every job and probe.
	life context.Context
	end  context.CancelFunc

	// podsMu is taken after a pod's lock, never before.
	podsMu   sync.Mutex
	pods     map[types.UID]*pod
	strays   sets.Set[types.UID]
	inFlight sync.WaitGroup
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
		nodeIP:   host.NodeIP,
		pods:     map[types.UID]*pod{},
	}
	records, err := s.store.load()
	if err != nil {
		return nil, err
	}
	if s.bootID, err = keeper.BootID(); err != nil {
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
		if err := p.observe(); err != nil {
			return nil, fmt.Errorf("pod %s: %w", describe(r.Pod), err)
		}
		p.noticeLostSandbox()
		if p.Sandbox.OnHost {
			p.Sandbox.IPs = []string{s.nodeIP} // it may have changed while no agent ran
		}
		s.pods[r.Pod.UID] = p
	}
	if s.strays, err = s.findStrays(); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Supervisor) runChanged(id string) {
	if id != "" {
		uid, _, _ := parseRunID(id)
		s.observer.PodChanged(uid)
		return
	}
	s.observer.NodeChanged()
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

// Node is the runtime's, but not ready while no container could be started.
func (s *Supervisor) Node(ctx context.Context) (provider.NodeInfo, error) {
	info, err := s.runtime.Node(ctx)
	if s.suspended.Load() {
		info.NotReady = &provider.Problem{Reason: "KubeletNotReady", Message: "node is shutting down"}
	} else if err := s.keeper.Unreachable(); err != nil {
		info.NotReady = &provider.Problem{Reason: "KubeletNotReady", Message: err.Error()}
	}
	return info, err
}

// List implements provider.Provider.
func (s *Supervisor) List(context.Context) ([]types.UID, error) { return s.uids(), nil }

// Sync implements provider.Provider.
func (s *Supervisor) Sync(ctx context.Context, spec *v1.Pod, in provider.Inputs) (provider.Status, error) {
	p, err := s.findOrAdd(spec)
	if err != nil {
		return provider.Status{}, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.Pod, p.inputs = spec, in
	p.start.follow(ctx)
	p.retryMountIfChanged()
	return p.step()
}

// findOrAdd saves a new pod's record before anything is made for it, so that a
// crash leaves nothing that List does not know.
func (s *Supervisor) findOrAdd(spec *v1.Pod) (*pod, error) {
	if p := s.find(spec.UID); p != nil {
		return p, nil
	}
	r := newRecord(spec)
	r.Sandbox.BootID = s.bootID
	if s.isStray(spec.UID) {
		if err := s.adoptRuns(r); err != nil {
			return nil, err
		}
	}
	if err := s.store.saveSlim(r); err != nil {
		return nil, err
	}
	p := s.newPod(r)
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	if s.suspended.Load() {
		p.suspendBy = time.Now()
	}
	s.pods[spec.UID] = p
	s.strays.Delete(spec.UID)
	return p, nil
}

// Stop implements provider.Provider.
func (s *Supervisor) Stop(_ context.Context, spec *v1.Pod, by time.Time) (provider.Status, error) {
	if s.find(spec.UID) == nil && !s.isStray(spec.UID) {
		return provider.Status{Phase: v1.PodFailed}, nil
	}
	p, err := s.findOrAdd(spec)
	if err != nil {
		return provider.Status{}, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if by.IsZero() {
		by = time.Now()
	}
	beginEnd{by}.apply(p)
	return p.step()
}

// Remove implements provider.Provider.
func (s *Supervisor) Remove(ctx context.Context, uid types.UID) error {
	p := s.find(uid)
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.Finished {
		return fmt.Errorf("pod %s has not finished", describe(p.Pod))
	}
	if err := p.dropRuns(ctx); err != nil {
		return err
	}
	if err := s.runtime.RemoveLogs(p.Pod); err != nil {
		return err
	}
	if err := s.store.Remove(uid); err != nil {
		return err
	}
	p.unsaved, p.lagging = false, false
	p.wakeAt(time.Time{})
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	delete(s.pods, uid)
	return nil
}

// dropRuns makes the keeper forget a finished pod's runs.
func (p *pod) dropRuns(ctx context.Context) error {
	for name, h := range p.Containers {
		latest := cmp.Or(h.Next, h.Current)
		if latest == nil {
			continue
		}
		// Any of the earlier ones may have been left, by a crash or an error.
		for attempt := range latest.Attempt + 1 {
			if err := p.keeper.Remove(ctx, runID(p.Pod.UID, name, attempt)); err != nil {
				return err
			}
		}
	}
	return nil
}
