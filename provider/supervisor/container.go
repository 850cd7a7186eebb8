package supervisor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/crilog"
	"github.com/vkubelet/vkubelet/provider/keeper"
)

// launchTimeout bounds the wait for the keeper. Launching again is safe.
const launchTimeout = 2 * time.Minute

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

func (p *pod) startContainer(m Member) work {
	next := p.nextRun(m, p.options.MaxBackOff)
	request := Request{
		Container: p.container(m, next), PodIPs: p.Sandbox.IPs, Inputs: p.inputs,
		Restarts: next.Attempt, LogPath: p.logPath(p.Pod, m.Name, next.Attempt),
		Target: func() (int, error) { return p.targetPID(m) },
	}
	intended := p.intendedRuns(m)
	// Admission never saw an ephemeral container, and may have had other settings.
	check := !p.checked || m.role == roleEphemeral
	return func(ctx context.Context) (func(), error) {
		if launched, err := p.anyLaunched(ctx, intended); launched || err != nil {
			return nil, err
		}
		if check {
			if err := p.Check(withOnlyEphemeral(request.Pod, m)); err != nil {
				return nil, ConfigError(err)
			}
		}
		launch, err := p.runtime.CreateContainer(ctx, request)
		if err != nil {
			return nil, err
		}
		next.ImageID, next.User, next.StopSignal = launch.ImageID, launch.User, launch.StopSignal
		next.RecursiveReadOnly, next.Confidential = launch.RecursiveReadOnly, launch.Task.Confidential
		if p.unproven(request.Pod, m, next.ImageID) {
			next.Ready = false
		}
		leave, err := p.gates.launch.enter(ctx)
		if err != nil {
			return nil, err
		}
		defer leave()
		if err := p.saveIntent(ctx, m.Name, next); err != nil {
			return nil, err
		}
		task := launch.Task
		task.ID, task.Stdin, task.StdinOnce, task.TTY = request.ID, m.Stdin, m.StdinOnce, m.TTY
		task.LogPath, task.LogLimits = request.LogPath, p.options.Logs

		// A stop must learn whether the launch happened, so it does not interrupt one.
		ctx, cancel := context.WithTimeout(p.life, launchTimeout)
		defer cancel()
		if err := p.keeper.Start(ctx, task); err != nil {
			return nil, &WaitError{Reason: "RunContainerError", Err: err}
		}
		p.forgetRun(ctx, request.Pod, m.Name, next.Attempt-2)
		return nil, nil
	}
}

// targetPID is Request.Target.
func (p *pod) targetPID(m Member) (int, error) {
	if m.target == "" {
		return 0, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if target := p.current(m.target); target.alive() {
		return target.PID, nil
	}
	return 0, ConfigError(fmt.Errorf("target container %s is not running", m.target))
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

// withOnlyEphemeral leaves out the ephemeral containers other than m, so that a
// refused one holds up nothing else.
func withOnlyEphemeral(pod *v1.Pod, m Member) *v1.Pod {
	view := *pod
	view.Spec.EphemeralContainers = slices.DeleteFunc(slices.Clone(pod.Spec.EphemeralContainers),
		func(other v1.EphemeralContainer) bool { return other.Name != m.Name })
	return &view
}

// saveIntent puts a run on disk before it can exist, unless the pod has begun to end.
func (p *pod) saveIntent(ctx context.Context, container string, next *run) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	next.Since = p.now()
	p.history(container).Next = next
	p.checked, p.unsaved = true, true
	if err := p.save(); err != nil {
		return err
	}
	p.inform(container, "Created", "Created container: "+container)
	return nil
}

// forgetRun drops a run that is neither the current nor the previous one.
func (p *pod) forgetRun(ctx context.Context, pod *v1.Pod, container string, attempt int32) {
	if attempt < 0 {
		return
	}
	err := errors.Join(
		crilog.Remove(p.logPath(pod, container, attempt)),
		p.keeper.Remove(ctx, runID(pod.UID, container, attempt)),
	)
	if err != nil {
		p.log.Warn("an old run's files stay until the pod is deleted", "container", container, "error", err)
	}
}

func (p *pod) signal(m Member, signal syscall.Signal, sent func(*stopping)) work {
	current := p.current(m.Name)
	id := p.container(m, current).ID
	return func(ctx context.Context) (func(), error) {
		if err := p.keeper.Signal(ctx, id, signal); err != nil {
			return nil, err
		}
		return func() { sent(current.Stopping) }, nil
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
