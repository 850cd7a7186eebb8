package supervisor

import (
	"context"
	"fmt"
	"path/filepath"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"
)

// container names a run to the runtime.
func (w *podWorker) container(m Member, r *containerRun) Container {
	return Container{
		Pod: w.checkpoint.Pod, Spec: m.Container, PID: r.PID,
		ID: runID(w.checkpoint.Pod.UID, m.Name, r.Attempt), ContainerID: w.checkpoint.containerID(m.Name, r),
	}
}

func (s *Supervisor) logPath(pod *v1.Pod, container string, attempt int32) string {
	return filepath.Join(s.runtime.LogDir(pod), container, fmt.Sprintf("%d.log", attempt))
}

func (c *podCheckpoint) nextRun(m Member, maxBackOff time.Duration) *containerRun {
	next := &containerRun{
		Generation:    c.Sandbox.Generation,
		Image:         m.Image,
		Resources:     m.Resources,
		PostStartDone: m.postStart() == nil,
		Ready:         m.ReadinessProbe == nil,
	}
	if last := c.current(m.Name); last != nil {
		next.Attempt = last.Attempt + 1
		if !last.ResetBackOff {
			next.BackOff = min(max(2*backOff(m, last), initialBackOff), maxBackOff)
		}
	}
	next.ContainerID = newContainerID(runID(c.Pod.UID, m.Name, next.Attempt))
	return next
}

// intendedRuns names the runs that are in the checkpoint, but have not been seen to start.
func (w *podWorker) intendedRuns(members ...Member) []string {
	var ids []string
	for _, m := range members {
		if h := w.checkpoint.Containers[m.Name]; h != nil && h.Next != nil {
			ids = append(ids, w.container(m, h.Next).ID)
		}
	}
	return ids
}

// anyLaunched waits for the launches that were left in flight. If one went through,
// nothing of it may be undone: it must be observed.
func (w *podWorker) anyLaunched(ctx context.Context, ids []string) (bool, error) {
	for _, id := range ids {
		if started, err := w.runtime.AwaitStart(ctx, id); started || err != nil {
			return started, err
		}
	}
	return false, nil
}

func (w *podWorker) signal(m Member) opFunc {
	current := w.checkpoint.current(m.Name)
	id, signal := w.container(m, current).ID, m.stopSignal(current.StopSignal)
	return func(ctx context.Context) (func(), error) {
		if err := w.runtime.Signal(ctx, id, signal); err != nil {
			return nil, err
		}
		return func() { current.Stopping.SignalledAt = w.checkpoint.now() }, nil
	}
}

func (w *podWorker) kill(m Member) opFunc {
	current := w.checkpoint.current(m.Name)
	id := w.container(m, current).ID
	return func(ctx context.Context) (func(), error) {
		if err := w.runtime.Signal(ctx, id, syscall.SIGKILL); err != nil {
			return nil, err
		}
		return func() { current.Stopping.Killed = true }, nil
	}
}

func (w *podWorker) removeContainer(m Member) opFunc {
	ended := w.checkpoint.current(m.Name)
	container := w.container(m, ended)
	return func(ctx context.Context) (func(), error) {
		if err := w.runtime.RemoveContainer(ctx, container); err != nil {
			return nil, err
		}
		return func() { ended.Removed = true }, nil
	}
}
