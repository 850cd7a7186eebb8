package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
)

// launchTimeout bounds the wait for the keeper. Launching again is safe.
const launchTimeout = 2 * time.Minute

// containerStart is one try at a container's next run.
type containerStart struct {
	pod     *pod
	member  Member
	next    *run
	request Request
	// task is set once the container is created, and savesBefore to the pod's saves until then.
	task        keeper.Spec
	savesBefore int
	commandRuns func() bool
}

func (p *pod) startContainer(m Member) work {
	next := p.nextRun(m, p.options.MaxBackOff)
	start := &containerStart{pod: p, member: m, next: next, request: Request{
		Container: p.container(m, next), PodIPs: p.Sandbox.IPs, Inputs: p.inputs,
		Restarts: next.Attempt, LogPath: p.logPath(p.Pod, m.Name, next.Attempt),
		Target: func() (int, error) { return p.targetPID(m) },
	}}
	order := p.jobs[job{jobStart, m.Name}]
	intended := p.intendedRuns(m)
	return func(ctx context.Context) (func(), error) {
		defer order.launched.pass()
		defer order.created.pass()
		if launched, err := p.anyLaunched(ctx, intended); launched || err != nil {
			return nil, err
		}
		if err := order.created.awaitTurn(ctx); err != nil {
			return nil, err
		}
		if err := start.create(ctx); err != nil {
			return nil, err
		}
		order.created.pass()
		if err := order.launched.awaitTurn(ctx); err != nil {
			return nil, err
		}
		return nil, start.launch(ctx)
	}
}

// create has the runtime prepare the run, and puts it in the record.
func (s *containerStart) create(ctx context.Context) error {
	p, m, next, request := s.pod, s.member, s.next, s.request
	request.SpecChanged = p.createdFor.Load() != request.Pod
	// Admission never saw an ephemeral container, and may have had other settings.
	if request.SpecChanged || m.role == roleEphemeral {
		if err := p.Check(withOnlyEphemeral(request.Pod, m)); err != nil {
			return ConfigError(err)
		}
	}
	launch, err := p.runtime.CreateContainer(ctx, request)
	if err != nil {
		return err
	}
	p.createdFor.Store(request.Pod)
	next.ImageID, next.User, next.StopSignal = launch.ImageID, launch.User, launch.StopSignal
	next.RecursiveReadOnly = launch.RecursiveReadOnly
	if p.unproven(request.Pod, m, next.ImageID) {
		next.Ready = false
	}
	s.task, s.commandRuns = launch.Task, launch.CommandRuns
	s.task.ID, s.task.Stdin, s.task.StdinOnce, s.task.TTY = request.ID, m.Stdin, m.StdinOnce, m.TTY
	s.task.LogPath, s.task.LogLimits = request.LogPath, p.options.Logs

	p.mu.Lock()
	defer p.mu.Unlock()
	next.Since = p.now()
	p.history(m.Name).Next = next
	p.lagging, s.savesBefore = true, p.saves
	return nil
}

func (s *containerStart) launch(ctx context.Context) error {
	p := s.pod
	if delay := p.batcher.delay(); delay > 0 && !s.saved() {
		sleep(ctx, delay)
	}
	leave, err := p.gates.launch.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	if err := s.saveIntent(ctx); err != nil {
		return err
	}
	// A stop must learn whether the launch happened, so it does not interrupt one.
	ctx, cancel := context.WithTimeout(p.life, launchTimeout)
	defer cancel()
	err = p.keeper.Start(ctx, s.task)
	if s.commandRuns != nil {
		err = cmp.Or(err, s.awaitCommand(ctx))
	}
	if err != nil {
		return &WaitError{Reason: "RunContainerError", Err: err}
	}
	p.forgetRun(ctx, s.request.Pod, s.member.Name, s.next.Attempt-2)
	return nil
}

// awaitCommand keeps a run from counting as started, and then as Ready, while its launcher may yet fail.
func (s *containerStart) awaitCommand(ctx context.Context) error {
	p := s.pod
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		s.next.inLauncher = false
	}()
	for pause := 2 * time.Millisecond; !s.commandRuns(); pause = min(pause*5/4, 100*time.Millisecond) {
		if state, err := p.keeper.State(s.task.ID); err != nil || state.Phase != keeper.Running {
			return err
		}
		sleep(ctx, pause)
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			return errors.Join(fmt.Errorf("the command did not start within %s", launchTimeout), p.keeper.Kill(p.life, s.task.ID))
		} else if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return nil
}

func (s *containerStart) saved() bool {
	s.pod.mu.Lock()
	defer s.pod.mu.Unlock()
	return s.pod.saves > s.savesBefore
}

// saveIntent puts the run on disk before it can exist, unless the pod has begun to end.
func (s *containerStart) saveIntent(ctx context.Context) error {
	p := s.pod
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	if p.saves == s.savesBefore {
		p.unsaved = true
		if err := p.save(); err != nil {
			return err
		}
	}
	s.next.Since, s.next.launchedHere, s.next.inLauncher = p.now(), true, s.commandRuns != nil
	p.inform(s.member.Name, "Created", "Created container: "+s.member.Name)
	return nil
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

// withOnlyEphemeral leaves out the ephemeral containers other than m, so that a
// refused one holds up nothing else.
func withOnlyEphemeral(pod *v1.Pod, m Member) *v1.Pod {
	view := *pod
	view.Spec.EphemeralContainers = slices.DeleteFunc(slices.Clone(pod.Spec.EphemeralContainers),
		func(other v1.EphemeralContainer) bool { return other.Name != m.Name })
	return &view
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
