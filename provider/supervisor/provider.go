package supervisor

import (
	"cmp"
	"context"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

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
