package supervisor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// job is slow work on a pod, or on one of its containers. Its result becomes an observation.
type job struct {
	kind      jobKind
	container string
}

type jobKind string

const (
	jobMount        jobKind = "mount volumes"
	jobStartSandbox jobKind = "start sandbox"
	jobStart        jobKind = "start container"
	jobPostStart    jobKind = "postStart hook"
	jobResize       jobKind = "resize container"
	jobPreStop      jobKind = "preStop hook"
	jobSignal       jobKind = "signal container"
	jobKill         jobKind = "kill container"
	jobRemove       jobKind = "remove container"
	jobStopSandbox  jobKind = "stop sandbox"
	jobResetSandbox jobKind = "replace sandbox"
)

// repeatable is true of work that can be done again with nobody the wiser.
func (k jobKind) repeatable() bool { return k == jobMount || k == jobRemove || k == jobStopSandbox }

// jobState is kept while a job is in flight, or has failed and not yet succeeded.
type jobState struct {
	running, cancelled bool
	cancel             context.CancelFunc
	// image is the one that a start was tried with.
	image string
	// created and launched keep a start in order with the pod's others.
	created, launched *milestone

	failures          int
	reason, message   string
	failedAt, retryAt time.Time
}

const (
	firstRetry   = 500 * time.Millisecond
	slowestRetry = 10 * time.Second

	// Registries count requests, so pulls back off as the kubelet's do.
	firstPullRetry   = 10 * time.Second
	slowestPullRetry = 5 * time.Minute
	// pullErrorShown is how long ErrImagePull shows before ImagePullBackOff.
	pullErrorShown = 3 * time.Second

	// slowAfter is how long a job may take before the pod gets an event about it.
	slowAfter = 15 * time.Second
)

// work does a job with the pod unlocked. What it returns is then called with the
// pod locked, to record the result.
type work func(ctx context.Context) (record func(), err error)

// prepare captures what a job needs while the pod is locked.
func (p *pod) prepare(j job, m Member) work {
	switch j.kind {
	case jobMount:
		return p.mountVolumes()
	case jobStartSandbox:
		return p.gates.startSandbox.around(p.startSandbox())
	case jobStopSandbox:
		return p.gates.stopSandbox.around(p.stopSandbox())
	case jobResetSandbox:
		return p.gates.stopSandbox.around(p.resetSandbox())
	case jobStart:
		return p.startContainer(m)
	case jobPostStart:
		return p.postStart(m)
	case jobResize:
		return p.resize(m)
	case jobPreStop:
		return p.preStop(m)
	case jobSignal:
		return p.signal(m)
	case jobKill:
		return p.kill(m)
	default:
		return p.gates.remove.around(p.removeContainer(m))
	}
}

func (p *pod) startJob(run runJob) {
	ctx, cancel := context.WithCancel(p.life)
	j, state := run.job, p.jobs[run.job]
	state.running, state.cancel = true, cancel
	m, _ := findMember(p.Pod, j.container)
	if j.kind == jobStart {
		previous := p.jobs[job{jobStart, run.after}]
		state.image, state.created, state.launched = m.Image, newMilestone(previous.created), newMilestone(previous.launched)
	}
	p.jobs[j] = state
	do, stopWarning := p.start.around(j, p.prepare(j, m)), p.warnIfSlow(j, state.launched)
	p.batcher.jobs.Add(1)
	p.background(func() {
		defer cancel()
		record, err := do(ctx)
		stopWarning()
		p.batcher.jobs.Add(-1)

		p.mu.Lock()
		defer p.mu.Unlock()
		if err != nil && ctx.Err() == nil {
			p.failJob(j, err)
		} else {
			delete(p.jobs, j)
		}
		if record != nil {
			record()
			p.lagging, p.unsaved = true, p.unsaved || !j.kind.repeatable()
		}
		p.requestStep()
	})
}

// warnIfSlow tells a pod what it waits for, unless stop comes first. A hook takes as long
// as the pod likes, and a start may be a pull, so for these the event is no warning.
func (p *pod) warnIfSlow(j job, launch *milestone) (stop func()) {
	event := provider.Event{
		Pod: p.Pod, Container: j.container, Reason: "Waiting",
		Warning: j.kind != jobStart && j.kind != jobPostStart && j.kind != jobPreStop,
		Message: fmt.Sprintf("The step %q has not finished after %s", j.kind, slowAfter),
	}
	done, stop := context.WithCancel(p.life)
	go func() {
		// A start that only waits for another is not the one to blame.
		if launch.awaitTurn(done) != nil || !sleep(done, slowAfter) {
			return
		}
		if err := p.keeper.Unreachable(); err != nil {
			event.Warning, event.Message = true, event.Message+": "+err.Error()
		}
		p.observer.Event(event)
	}()
	return stop
}

// sleep reports whether ctx outlasted the pause.
func sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-time.After(pause):
		return true
	case <-ctx.Done():
		return false
	}
}

func (p *pod) failJob(j job, err error) {
	tried := p.jobs[j]
	state := jobState{image: tried.image, failures: tried.failures + 1, failedAt: p.now(), reason: "CreateContainerError", message: err.Error()}
	told := false
	if wait, ok := errors.AsType[*WaitError](err); ok {
		state.reason, told = wait.Reason, wait.EventRecorded
	}
	delay := doubled(firstRetry, tried.failures, slowestRetry)
	if state.reason == ReasonImagePull {
		delay = doubled(firstPullRetry, tried.failures, slowestPullRetry)
	}
	state.retryAt = state.failedAt.Add(delay)
	p.jobs[j] = state

	level := slog.LevelWarn
	if state.message == tried.message {
		level = slog.LevelDebug
	}
	p.log.Log(p.life, level, "pod step failed; it will be retried", "step", j.kind, "container", j.container, "error", err)
	switch {
	case j.kind == jobMount:
		p.warn("", "FailedMount", state.message)
	case state.reason == ReasonNetworkNotReady:
		p.warn("", state.reason, state.message)
	case j.kind == jobStartSandbox:
		p.warn("", "FailedCreatePodSandBox", "Failed to create pod sandbox: "+state.message)
	case j.kind == jobStart && told:
		p.warn(j.container, "Failed", "Error: "+state.reason)
	case j.kind == jobStart:
		p.warn(j.container, "Failed", "Error: "+state.message)
	case j.kind == jobResize:
		// The agent reports it, from the status.
	default:
		p.warn("", "FailedKillPod", "error killing pod: "+state.message)
	}
}

func doubled(first time.Duration, times int, limit time.Duration) time.Duration {
	return min(first<<min(times, 16), limit)
}
