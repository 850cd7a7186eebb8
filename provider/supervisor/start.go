package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/timing"
)

// launchTimeout bounds Launch.Start. Launching again is safe.
const launchTimeout = 2 * time.Minute

// containerStart is one try at a container's next run.
type containerStart struct {
	worker  *podWorker
	spec    PodContainer
	next    *containerRun
	request Request
	// start is the runtime's, once the container is created.
	start func(context.Context) error
	// savesBefore is the worker's count of saves when the run was put in the checkpoint.
	savesBefore int
}

func (w *podWorker) startContainer(ctr PodContainer) opFunc {
	options := w.supervisor.config.Options
	next := w.checkpoint.nextRun(ctr, options.MaxBackOff)
	next.Offline = w.isOffline()
	start := &containerStart{worker: w, spec: ctr, next: next, request: Request{
		Container: w.container(ctr, next),
		PodIPs:    w.checkpoint.Sandbox.IPs,
		Inputs:    w.inputs,
		Restarts:  next.Attempt,
		LogPath:   w.supervisor.logPath(w.checkpoint.Pod, ctr.Name, next.Attempt),
		LogLimits: crilog.Limits{MaxSize: int64(options.LogMaxSize), MaxFiles: options.LogMaxFiles},
		Target:    func() (int, error) { return w.targetPID(ctr) },

		LastImageID:  w.checkpoint.lastImageID(ctr),
		absentTokens: w.checkpoint.Sandbox.AbsentTokens,
	}}
	if w.mustRepeat(ctr) {
		start.request.Inputs = nil
		start.request.Repeat = &Repeat{ImageID: w.checkpoint.current(ctr.Name).ImageID}
	}
	order := w.operations[opKey{opStart, ctr.Name}]
	intended := w.intendedRuns(ctr)
	return func(ctx context.Context) (func(), error) {
		defer order.launched.pass()
		defer order.created.pass()
		if launched, err := w.anyLaunched(ctx, intended); launched || err != nil {
			return nil, err
		}
		if err := order.created.wait(ctx); err != nil {
			return nil, err
		}
		if err := start.create(ctx); err != nil {
			return nil, start.counted(ctx, err)
		}
		order.created.pass()
		if err := order.launched.wait(ctx); err != nil {
			return nil, err
		}
		return nil, start.counted(ctx, start.launch(ctx))
	}
}

// counted returns the error of a start. Like the kubelet, it counts no restart as part of the pod's start.
func (s *containerStart) counted(ctx context.Context, err error) error {
	if s.request.Restarts > 0 {
		return err
	}
	return timing.RecordUserNamespace(ctx, s.request.Pod, timing.StartContainer, err)
}

// create has the runtime prepare the run, and puts it in the checkpoint.
func (s *containerStart) create(ctx context.Context) error {
	w, ctr, next, request := s.worker, s.spec, s.next, s.request
	request.SpecChanged = w.createdFor.Load() != request.Pod
	// Admission never saw an ephemeral container, and may have had other settings.
	if request.SpecChanged || ctr.role == roleEphemeral {
		if err := w.supervisor.checkAdmitted(request.Pod, ctr); err != nil {
			return ConfigError(err)
		}
	}
	if request.Repeat != nil {
		if err := request.Repeat.recoverEnv(w.runtime.envRetainer, request.Container); err != nil {
			return err
		}
	}
	launch, err := w.runtime.CreateContainer(ctx, request)
	if err != nil {
		return err
	}
	w.createdFor.Store(request.Pod)
	s.start = launch.Start
	next.ImageID = launch.ImageID
	next.User = launch.User
	next.StopSignal = launch.StopSignal
	next.RecursiveReadOnly = launch.RecursiveReadOnly
	if w.supervisor.unproven(request.Pod, ctr, next.ImageID) {
		next.Ready = false
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	next.Since = w.checkpoint.now()
	w.checkpoint.history(ctr.Name).Next = next
	w.dirty = true
	s.savesBefore = w.saves
	return nil
}

func (s *containerStart) launch(ctx context.Context) error {
	w := s.worker
	// The delay lets the pod's other containers share one save.
	if delay := w.queue.batchDelay(); delay > 0 && !s.saved() {
		sleep(ctx, delay)
	}
	release, err := w.supervisor.limiters.launch.acquire(ctx)
	if err != nil {
		return err
	}
	defer release()
	if err := s.saveIntent(ctx); err != nil {
		return err
	}
	// A termination must learn whether the launch happened, so it does not interrupt one.
	ctx, cancel := context.WithTimeoutCause(w.supervisor.lifetime, launchTimeout, fmt.Errorf("the command did not start within %s", launchTimeout))
	defer cancel()
	if err := timed(ctx, timing.StartContainer, func() error { return s.start(ctx) }); err != nil {
		return &WaitError{Reason: "RunContainerError", Err: err}
	}
	w.forgetRun(ctx, s.request.Pod, s.spec.Name, s.next.Attempt-2)
	return nil
}

func (s *containerStart) saved() bool {
	s.worker.mu.Lock()
	defer s.worker.mu.Unlock()
	return s.worker.saves > s.savesBefore
}

// saveIntent puts the run on disk before it can exist, unless the start has been cancelled.
func (s *containerStart) saveIntent(ctx context.Context) error {
	w := s.worker
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	if w.saves == s.savesBefore {
		w.mustSave = true
		if err := w.save(); err != nil {
			return err
		}
	}
	s.next.Since = w.checkpoint.now()
	s.next.launchedHere = true
	w.event(s.spec.Name, "Created", "Created container: "+s.spec.Name)
	return nil
}

// targetPID is Request.Target.
func (w *podWorker) targetPID(ctr PodContainer) (int, error) {
	if ctr.target == "" {
		return 0, nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if target := w.checkpoint.current(ctr.target); target.alive() {
		return target.PID, nil
	}
	return 0, ConfigError(fmt.Errorf("target container %s is not running", ctr.target))
}

// withOnlyEphemeral leaves out the ephemeral containers other than ctr, so that a
// refused one holds up nothing else.
func withOnlyEphemeral(pod *v1.Pod, ctr PodContainer) *v1.Pod {
	view := *pod
	view.Spec.EphemeralContainers = slices.DeleteFunc(slices.Clone(pod.Spec.EphemeralContainers),
		func(other v1.EphemeralContainer) bool { return other.Name != ctr.Name })
	return &view
}

// forgetRun drops a run that is neither the current nor the previous one.
func (w *podWorker) forgetRun(ctx context.Context, pod *v1.Pod, container string, attempt int32) {
	if attempt < 0 {
		return
	}
	err := errors.Join(
		crilog.Remove(w.supervisor.logPath(pod, container, attempt)),
		w.runtime.Forget(ctx, runID(pod.UID, container, attempt)),
	)
	if err != nil {
		w.log.Warn("an old run's files stay until the pod is deleted", "container", container, "error", err)
	}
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

// lastImageID is Request.LastImageID.
func (c *podCheckpoint) lastImageID(ctr PodContainer) string {
	for _, other := range slices.Insert(PodContainers(c.Pod), 0, ctr) {
		// A run with no start time was read from the pod's status, which others can write.
		if run := c.current(other.Name); run != nil && run.Image == ctr.Image && !run.StartedAt.IsZero() {
			return run.ImageID
		}
	}
	return ""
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

// startBarrier is a point that a container's start passes only after the start before it.
// plan starts a pod's containers together, so that they share steps and saves, and
// barriers keep them in the order of the spec.
type startBarrier struct {
	// previous ends when the earlier start has passed, and passed when this one has.
	previous, passed context.Context
	markPassed       context.CancelFunc
}

// newStartBarrier takes nil for a start that follows none.
func newStartBarrier(after *startBarrier) *startBarrier {
	b := &startBarrier{}
	b.passed, b.markPassed = context.WithCancel(context.Background())
	if after != nil {
		b.previous = after.passed
	}
	return b
}

// blocked reports whether the earlier start has yet to pass.
func (b *startBarrier) blocked() bool {
	return b != nil && b.previous != nil && b.previous.Err() == nil
}

// wait returns once the earlier start has passed.
func (b *startBarrier) wait(ctx context.Context) error {
	if b.blocked() {
		select {
		case <-b.previous.Done():
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// pass lets the next start go on. If this one failed early, the next still waits for the earlier ones.
func (b *startBarrier) pass() {
	if b.blocked() {
		context.AfterFunc(b.previous, b.markPassed)
	} else {
		b.markPassed()
	}
}
