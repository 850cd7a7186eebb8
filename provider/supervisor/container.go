package supervisor

import (
	"context"
	"fmt"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
)

// container names a run to the runtime.
func (p *pod) container(m Member, r *run) Container {
	return Container{
		Pod: p.Pod, Spec: m.Container, PID: r.PID,
		ID: runID(p.Pod.UID, m.Name, r.Attempt), ContainerID: p.containerID(m.Name, r),
	}
}

func (s *Supervisor) logPath(pod *v1.Pod, container string, attempt int32) string {
	return filepath.Join(s.runtime.LogDir(pod), container, fmt.Sprintf("%d.log", attempt))
}

func (r *record) nextRun(m Member, maxBackOff time.Duration) *run {
	next := &run{
		Generation:    r.Sandbox.Generation,
		Image:         m.Image,
		Resources:     m.Resources,
		PostStartDone: m.postStart() == nil,
		Ready:         m.ReadinessProbe == nil,
	}
	if last := r.current(m.Name); last != nil {
		next.Attempt = last.Attempt + 1
		if !last.Forgiven {
			next.BackOff = min(max(2*backOff(m, last), firstBackOff), maxBackOff)
		}
	}
	next.ContainerID = newContainerID(runID(r.Pod.UID, m.Name, next.Attempt))
	return next
}

// intendedRuns names the runs that are on record, but not known to the keeper.
func (p *pod) intendedRuns(members ...Member) []string {
	var ids []string
	for _, m := range members {
		if h := p.Containers[m.Name]; h != nil && h.Next != nil {
			ids = append(ids, p.container(m, h.Next).ID)
		}
	}
	return ids
}

// anyLaunched waits out the launches that an earlier agent or keeper left in
// flight. If one went through, nothing of it may be undone: it must be observed.
func (s *Supervisor) anyLaunched(ctx context.Context, ids []string) (bool, error) {
	for _, id := range ids {
		if state, err := s.keeper.Settle(ctx, id); err != nil || state.Phase != keeper.Absent {
			return err == nil, err
		}
	}
	return false, nil
}

func (p *pod) signal(m Member) work {
	current := p.current(m.Name)
	id, signal := p.container(m, current).ID, m.stopSignal(current.StopSignal)
	return func(ctx context.Context) (func(), error) {
		if err := p.keeper.Signal(ctx, id, signal); err != nil {
			return nil, err
		}
		return func() { current.Stopping.SignalledAt = p.now() }, nil
	}
}

// kill lasts until the container has ended, so that one which cannot gets an event.
func (p *pod) kill(m Member) work {
	current := p.current(m.Name)
	id := p.container(m, current).ID
	return func(ctx context.Context) (func(), error) {
		if err := p.keeper.Kill(ctx, id); err != nil {
			return nil, err
		}
		return func() { current.Stopping.Killed = true }, nil
	}
}

func (p *pod) removeContainer(m Member) work {
	ended := p.current(m.Name)
	container := p.container(m, ended)
	return func(ctx context.Context) (func(), error) {
		if err := p.runtime.RemoveContainer(ctx, container); err != nil {
			return nil, err
		}
		return func() { ended.Removed = true }, nil
	}
}
