package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

// Node is the runtime's, but not ready while no container could be started.
func (s *Supervisor) Node(ctx context.Context) (provider.NodeInfo, error) {
	info, err := s.runtime.Node(ctx)
	// Pods may have lost their addresses with the old ranges.
	ranges := s.podCIDRs()
	if old := s.lastPodCIDRs.Swap(&ranges); old == nil || !slices.Equal(*old, ranges) {
		s.wakeAll()
	}
	s.wakeFailedSandboxes()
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
	if s.isRemoving(spec.UID) {
		return nil, errors.New("the keeper has yet to forget an earlier pod of this UID")
	}
	r := newRecord(spec)
	r.Sandbox.BootID = s.bootID
	if s.isStray(spec.UID) {
		if err := s.adoptRuns(r); err != nil {
			return nil, err
		}
	}
	r.setClock()
	if err := s.store.saveSlim(r); err != nil {
		return nil, err
	}
	p := s.newPod(r)
	if aside, damaged := s.store.setAside(spec.UID); damaged && spec.Name != "" {
		p.warn("", ReasonDamagedRecord, fmt.Sprintf("The pod's record was damaged, and has been rebuilt from its containers and its status. "+
			"The damaged one is kept as %s until the pod is deleted.", aside))
	}
	s.podsMu.Lock()
	defer s.podsMu.Unlock()
	if s.suspended.Load() {
		p.suspendBy = p.now()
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
	beginEnd{p.steadyDeadline(by)}.apply(p)
	return p.step()
}
