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
func (w *podWorker) container(ctr PodContainer, r *containerRun) Container {
	return Container{
		Pod: w.checkpoint.Pod, Spec: ctr.Container, PID: r.PID,
		ID: runID(w.checkpoint.Pod.UID, ctr.Name, r.Attempt), ContainerID: w.checkpoint.containerID(ctr.Name, r),
	}
}

func (s *Supervisor) logPath(pod *v1.Pod, container string, attempt int32) string {
	return filepath.Join(s.runtime.LogDir(pod), container, fmt.Sprintf("%d.log", attempt))
}

func (c *podCheckpoint) nextRun(ctr PodContainer, maxBackOff time.Duration) *containerRun {
	next := &containerRun{
		Generation:    c.Sandbox.Generation,
		Image:         ctr.Image,
		Resources:     ctr.Resources,
		PostStartDone: ctr.postStart() == nil,
		Ready:         ctr.ReadinessProbe == nil,
	}
	if last := c.current(ctr.Name); last != nil {
		next.Attempt = last.Attempt + 1
		if !last.ResetBackOff {
			next.BackOff = min(max(2*backOff(ctr, last), initialBackOff), maxBackOff)
		}
	}
	next.ContainerID = newContainerID(runID(c.Pod.UID, ctr.Name, next.Attempt))
	return next
}

// intendedRuns names the runs that are in the checkpoint, but have not been seen to start.
func (w *podWorker) intendedRuns(containers ...PodContainer) []string {
	var ids []string
	for _, ctr := range containers {
		if h := w.checkpoint.Containers[ctr.Name]; h != nil && h.Next != nil {
			ids = append(ids, w.container(ctr, h.Next).ID)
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

func (w *podWorker) signal(ctr PodContainer) opFunc {
	current := w.checkpoint.current(ctr.Name)
	id, signal := w.container(ctr, current).ID, ctr.stopSignal(current.StopSignal)
	return func(ctx context.Context) (func(), error) {
		if err := w.runtime.Signal(ctx, id, signal); err != nil {
			return nil, err
		}
		return func() { current.Stopping.SignalledAt = w.checkpoint.now() }, nil
	}
}

func (w *podWorker) kill(ctr PodContainer) opFunc {
	current := w.checkpoint.current(ctr.Name)
	id := w.container(ctr, current).ID
	return func(ctx context.Context) (func(), error) {
		if err := w.runtime.Signal(ctx, id, syscall.SIGKILL); err != nil {
			return nil, err
		}
		return func() { current.Stopping.Killed = true }, nil
	}
}

func (w *podWorker) removeContainer(ctr PodContainer) opFunc {
	ended := w.checkpoint.current(ctr.Name)
	container := w.container(ctr, ended)
	return func(ctx context.Context) (func(), error) {
		if err := w.runtime.RemoveContainer(ctx, container); err != nil {
			return nil, err
		}
		return func() { ended.Removed = true }, nil
	}
}
